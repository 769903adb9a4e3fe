"""Every framework's messages, read as one kind of *turn*, and written again for a model.

`reading` makes a `Turn` of any event, with a module of `dialects` for each product. `pairing` puts calls and
their results together, and `openai` and `anthropic` write the outcome. Stored payloads are never changed.
"""

from cellq_core.transcript.reading import event_type_for, events_in, read
from cellq_core.transcript.turn import Turn

__all__ = ["Turn", "event_type_for", "events_in", "read"]
