"""What a sender asks about its own commands."""

from cellq_core.api.base import Read, ShardOp


class ReadPending(ShardOp, tag="read_pending"):
    """Answers, as a JSON list, the tokens of the sender's commands that the owner has yet to answer.

    It covers all of the sender's requests, and its writes to the cells with these names. The answer arrives
    after every reply that was given before it.
    """

    names: list[str]


class FindReceipt(Read, tag="find_receipt"):
    """Answers what the write with this key answered, refusals included, or no bytes if there was none."""

    key: str
    digest: bytes
