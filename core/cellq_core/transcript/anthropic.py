"""Exchanges as the `system` and `messages` of a request to Anthropic.

Signed thinking is valid only after exactly what the model was sent when it wrote it, so two things hold here.
What is written for an exchange does not depend on later ones. And where a block is left out that the model
saw, the thinking that it wrote after seeing it is left out too. Thinking can always be left out: in the
middle of a turn that uses tools, the API then goes on without it.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

from msgspec import Struct

from cellq_core.json.values import Value, array, string
from cellq_core.transcript import anthropic_blocks as blocks
from cellq_core.transcript import repairs
from cellq_core.transcript.anthropic_blocks import SERVER_USES, THINKING, Block
from cellq_core.transcript.cache_marks import CacheMarks, mark_of
from cellq_core.transcript.pairing import Exchange
from cellq_core.transcript.turn import Call, Content, Native, Part, Reasoning, Result, Turn

_ID_CHARACTERS = 64
_SERVER_IDS = "srvtoolu_", "mcptoolu_"


class _Message(Struct, gc=False):
    role: str
    blocks: list[Block]


def _sendable(turn: Turn) -> list[Part]:
    """Less what a compaction block stands for, and the calls and thinking of a model that then declined."""
    if not turn.of(Native):
        return turn.parts
    found = blocks.compactions(turn)
    first = found[-1][0] if len(found) > 1 or (found and found[0][1]) else 0
    fallback = max(blocks.own(turn, "fallback"), default=0)
    return [
        part
        for index, part in enumerate(turn.parts)
        if index >= first and (index >= fallback or not isinstance(part, Call | Reasoning))
    ]


class _Drafts:
    def __init__(self) -> None:
        # An id may come only once in a whole request.
        self._used_ids: dict[str, int] = {}
        self._citable = Counter[str]()
        # Some frameworks store a server tool's blocks as a call and a result, which the model never saw.
        self._is_converted = False

    def messages(self, exchanges: Iterable[Exchange]) -> Iterator[_Message]:
        # Results open the user's next message.
        answers: list[Block] = []
        for turn, results, is_stale in exchanges:
            said, ids = self._said(turn, is_stale)
            if answers and turn.role == "user":
                said = answers + said
            elif answers:
                yield _Message("user", answers)
            if said:
                yield _Message(turn.role, said)
            answers = self._answers(results, ids) if results else []
        if answers:
            yield _Message("user", answers)

    def _said(self, turn: Turn, is_stale: bool) -> tuple[list[Block], dict[str | None, str]]:
        """The blocks, and the id that each call got."""
        said: list[Block] = []
        ids: dict[str | None, str] = {}
        for part in _sendable(turn):
            if isinstance(part, Content):
                if part.text.strip():
                    # A citation counts the documents from the start of the request that it answered.
                    said.append(
                        self._noted(blocks.content(part, turn.role, {} if is_stale else self._citable))
                    )
            elif isinstance(part, Call):
                ids[part.id] = repairs.unique(
                    repairs.plain_name(part.id or ""), self._used_ids, _ID_CHARACTERS
                )
                said.append(blocks.call(part, ids[part.id]))
                self._is_converted |= ids[part.id].startswith(_SERVER_IDS)
            elif (
                isinstance(part, Reasoning)
                and turn.role == "assistant"
                and not (is_stale or self._is_converted)
            ):
                said += filter(None, [blocks.thinking(part)])
        return said, ids

    def _noted(self, block: Block) -> Block:
        if block.kind in ("document", "search_result"):
            self._citable[block.kind] += 1
        elif block.kind in SERVER_USES:
            use_id = Value(block.source)["id"].as_text()
            block.is_left_out = use_id in self._used_ids
            self._used_ids.setdefault(use_id, 1)
        return block

    def _answers(self, results: list[Result], ids: dict[str | None, str]) -> list[Block]:
        written = [blocks.result(result, ids[result.id]) for result in results if result.id in ids]
        for _, inside, outside in written:
            for block in inside + outside:
                self._noted(block)
        return [block for block, _, _ in written] + [block for _, _, outside in written for block in outside]


def _with_server_tools_paired(messages: Iterable[_Message]) -> Iterator[list[_Message]]:
    """Messages in runs, each of which ends when none of Anthropic's own tools is still running.

    Such a tool's result comes in a later reply if the turn paused, or called the user's tools meanwhile. The
    API waits for it until the user says something else, or another model takes over.
    """
    run: list[_Message] = []
    running: dict[str | None, Block] = {}
    for message in messages:
        for block in message.blocks:
            if running and (
                block.kind == "fallback" or (message.role == "user" and block.kind != "tool_result")
            ):
                for each in running.values():
                    each.is_left_out = True
                running.clear()
            if block.kind in SERVER_USES and not block.is_left_out:
                running[Value(block.source)["id"].text] = block
            elif block.kind.endswith("_tool_result"):
                block.is_left_out = running.pop(Value(block.source)["tool_use_id"].text, None) is None
        run.append(message)
        if not running:
            yield run
            run = []
    yield run


def _repaired(run: list[_Message]) -> Iterator[_Message]:
    has_gap = False
    callers: set[str | None] = {None}
    for message in run:
        kept = []
        for block in message.blocks:
            # What the model that declined left unfinished was never shown to the next.
            has_gap = (has_gap or block.is_left_out) and block.kind != "fallback"
            if block.is_left_out or (has_gap and block.kind == THINKING):
                continue
            if not block.plain and b'"caller"' in block.source:
                made = Value(block.source)
                if made["caller"]["tool_id"].text not in callers:
                    block.source = made.patched(caller=None)
            if block.kind in SERVER_USES:
                callers.add(Value(block.source)["id"].text)
            kept.append(block)
        while kept and kept[-1].kind == THINKING:
            kept.pop()
        if kept:
            yield _Message(message.role, kept)


def _messages(exchanges: Iterable[Exchange]) -> Iterator[_Message]:
    last, has_thinking = None, False
    for run in _with_server_tools_paired(_Drafts().messages(exchanges)):
        for message in _repaired(run):
            if last:
                yield last
            last = message
            has_thinking = has_thinking or THINKING in [block.kind for block in message.blocks]
    if last is None:
        return
    # The API continues a last message of the assistant's, unless it ends in a space. A model that thinks
    # continues none, so then a message will follow, and this one must stay as it is.
    if last.role == "assistant" and (end := last.blocks[-1]).kind == "text" and not has_thinking:
        words = string(Value(end.source)["text"].as_text().rstrip())
        end.source, end.plain = Value(end.source).patched(text=words), end.plain and words
    yield last


class Request:
    def __init__(self, system: Iterable[Turn]) -> None:
        self._marks = CacheMarks()
        said = [part for turn in system for part in turn.content if part.text.strip()]
        if any(mark_of(part.source) for part in said):
            self.system = array(self._marks.limited(blocks.text(p.text, p.source).source) for p in said)
        else:
            self.system = string("\n\n".join(part.text for part in said))

    def count_marks(self, exchanges: Iterable[Exchange]) -> None:
        """Call this first if the messages may have too many cache marks, so that the newest stay."""
        counted = CacheMarks()
        for message in _messages(exchanges):
            for block in message.blocks:
                counted.limited(block.source)
        self._marks.total = self._marks.seen + counted.seen

    def messages(self, exchanges: Iterable[Exchange]) -> Iterator[bytes]:
        """The exchanges are the user's and the assistant's."""
        for message in _messages(exchanges):
            for block in message.blocks:
                if not block.plain:
                    block.source = self._marks.limited(block.source)
            yield b'{"role":"%b","content":%b}' % (message.role.encode(), blocks.listed(message.blocks))
