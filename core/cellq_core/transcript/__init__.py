"""Every framework's messages, read as one kind of *turn*, and written again for a model.

`reading` makes a `Turn` of any event, with `content` for the parts of a message. `pairing` puts calls and
their results together, and `openai` and `anthropic` write the outcome. Stored payloads are never changed.
"""

from cellq_core.transcript.reading import event_type_for, read
from cellq_core.transcript.turn import Turn

__all__ = ["Turn", "event_type_for", "read"]
