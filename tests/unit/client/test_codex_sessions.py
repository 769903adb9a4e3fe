"""An imported session of Codex has the history that Codex rebuilds from its file."""

import random

from tests.support.imported import lines

SUMMARY = "Another language model started to solve this problem and produced a summary."


def message(role, text):
    kind = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}


def line(kind, **payload):
    return {"timestamp": "2026-01-01T10:00:00.000Z", "type": kind, "payload": payload}


def item(role, text):
    return line("response_item", **message(role, text))


META = line("session_meta", id="codex-1")


def is_context(each):
    return each.get("role") in ("user", "developer") and each["content"][0]["text"].startswith("<")


def is_prompt(each):
    return each.get("role") == "user" and not is_context(each)


def rebuilt(rollout):
    """Codex's two passes: back to the newest compaction whose turn was not undone, and then forwards."""
    history, start, to_undo, compaction, has_prompt = [], 0, 0, None, False
    for index, each in reversed(list(enumerate(rollout))):
        payload = each["payload"]
        to_undo += payload.get("num_turns", 0)
        has_prompt |= each["type"] == "response_item" and is_prompt(payload)
        if compaction is None and "replacement_history" in payload:
            compaction = index
        if payload.get("type") == "task_started":
            if compaction is not None and not to_undo:
                history, start = list(rollout[compaction]["payload"]["replacement_history"]), compaction + 1
                break
            to_undo, compaction, has_prompt = max(0, to_undo - has_prompt), None, False
    for each in rollout[start:]:
        prompts = [index for index, held in enumerate(history) if is_prompt(held)]
        if each["type"] == "response_item":
            history.append(each["payload"])
        elif prompts and (turns := each["payload"].get("num_turns")):
            cut = prompts[-min(turns, len(prompts))]
            while cut > prompts[0] and is_context(history[cut - 1]):
                cut -= 1
            del history[cut:]
    return history


def rollout(seed):
    choice, made = random.Random(seed), [META]

    def word():
        return f"w{len(made)}"

    def compact():
        kept = [each for each in rebuilt(made) if is_prompt(each) and SUMMARY not in str(each)][-2:]
        if not kept:
            return
        rules = [message("developer", f"<permissions instructions>{word()}")] * choice.randrange(2)
        history = [*rules, *kept, message("user", summary := f"{SUMMARY}\n{word()}")]
        made.append(line("compacted", message=summary, replacement_history=history))

    def turn():
        if len(made) > 2 and choice.random() < 0.15:
            compact()
        if choice.random() < 0.4:
            made.append(item("developer", f"<model_switch>{word()}</model_switch>"))
        if choice.random() < 0.4:
            made.append(item("user", f"<environment_context>{word()}</environment_context>"))
        made.extend([line("turn_context"), item("user", word()), line("event_msg", type="user_message")])
        for _ in range(choice.randrange(3)):
            asked = {"type": "function_call", "call_id": word(), "name": "shell", "arguments": "{}"}
            given = {"type": "function_call_output", "call_id": word(), "output": f"{word()}!"}
            made.extend([line("response_item", **asked), line("response_item", **given)])
            if choice.random() < 0.1:
                compact()
        aborted = choice.random() < 0.2
        made.append(item("user", "<turn_aborted>.</turn_aborted>") if aborted else item("assistant", word()))

    for step in [turn, *choice.choices([turn, turn, turn, compact, None, None], k=choice.randint(1, 9))]:
        if step:
            made.append(line("event_msg", type="task_started", turn_id=word()))
            step()
            made.append(line("event_msg", type="task_complete"))
        else:
            made.append(
                line("event_msg", type="thread_rolled_back", num_turns=choice.choice([0, 1, 1, 2, 9]))
            )
    return made


def said(context):
    return [(each["role"], each["content"]) for each in context if each["content"]]


def test_random_sessions_read_as_codex_rebuilds_them(load):
    for seed in range(150):
        made = rollout(seed)
        found, cell = load(lines(*made))
        assert said(cell.context()) == [
            (each["role"].replace("developer", "system"), each["content"][0]["text"])
            if "role" in each
            else ("tool", each["output"])
            for each in rebuilt(made)
            if each["type"] != "function_call"
        ], seed
        assert len(found.events) == len(made)


def test_an_undone_turn_is_a_branch_of_its_own(load):
    undo = line("event_msg", type="thread_rolled_back", num_turns=1)
    turns = [item(role, text) for text in "AB" for role in ("user", "assistant")]
    cell = load(lines(META, *turns, undo, item("user", "C")))[1]
    assert said(cell.context()) == [("user", "A"), ("assistant", "A"), ("user", "C")]
    assert (cell.sequences(), len(cell.events(all_branches=True))) == ([1, 2, 3, 6, 7], 7)


def test_an_early_compaction_keeps_the_newest_prompts_before_its_summary(load):
    old = [
        item("user", "Forgotten"),
        item("user", "x" * 80_000),
        item("user", "Kept"),
        item("assistant", "No"),
    ]
    context = item("user", "<environment_context>.</environment_context>")
    cell = load(lines(META, *old, context, line("compacted", message="Summary"), item("assistant", "Next")))[
        1
    ]
    assert [text[:7] for _, text in said(cell.context())] == ["xxxxxxx", "Kept", "Summary", "Next"]


def test_a_summary_that_only_openai_can_read_cuts_nothing(load):
    history = [message("user", "A"), {"type": "compaction", "encrypted_content": "gAAA"}]
    compacted = line("compacted", message="", replacement_history=history)
    cell = load(lines(META, item("user", "A"), item("assistant", "B"), compacted))[1]
    assert said(cell.context()) == [("user", "A"), ("assistant", "B")]
