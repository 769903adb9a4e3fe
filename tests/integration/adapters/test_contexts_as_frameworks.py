"""For random runs with a scripted model, a cell's context says what the framework sends its own model."""

import json
import random
from base64 import b64encode
from itertools import count

import httpx2
import pytest
from agents import Agent as OpenAIAgent
from agents import OpenAIChatCompletionsModel, RunConfig, Runner, function_tool
from anthropic import AsyncAnthropic
from google.adk.agents import Agent as AdkAgent
from google.adk.apps import App
from google.adk.apps.app import EventsCompactionConfig
from google.adk.apps.llm_event_summarizer import LlmEventSummarizer
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import Runner as AdkRunner
from google.adk.tools import FunctionTool, LongRunningFunctionTool
from google.genai.types import Content, FunctionCall, FunctionResponse, Part
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, SystemMessage
from langchain_core.messages.utils import convert_to_openai_messages
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from openai import AsyncOpenAI
from pydantic_ai import Agent, BinaryContent, ImageUrl, ModelRetry
from pydantic_ai.conversation import Conversation
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider

from cellq import AsyncClient, Client
from cellq.adapters.adk import CellqSessionService
from cellq.adapters.langgraph import CellqSaver
from cellq.adapters.openai_agents import CellqSession
from cellq.adapters.pydantic_ai import CellqConversationStore
from tests.integration.adapters.graphs import on

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("seed", range(2))]

# In base64 it has both of the letters that the alphabet for URLs spells differently.
PNG = b"\x89PNG\r\n\x1a\n\xfb\xff\xfe\xfb\xef\xbe"
PNG_URL = f"data:image/png;base64,{b64encode(PNG).decode()}"
# Nothing is sent there: the clients below have a transport that answers by itself.
NOWHERE = "http://127.0.0.1:1"


class Script(random.Random):
    """Chance, and words that never repeat."""

    def __init__(self, seed):
        super().__init__(seed)
        self._numbers = count()

    def word(self, start):
        return f"{start}{next(self._numbers)}"

    def maybe(self, *items):
        return list(items) if self.random() < 0.5 else []

    def tools(self, names, has_results):
        """The tools to call at once, each with an id."""
        most = 0 if self.random() < (0.7 if has_results else 0.25) else self.randint(1, 3)
        return [(name, self.word("call_")) for name in self.choices(names, k=most)]


def answering(reply):
    """An HTTP client whose every request gets what `reply` makes of its body."""
    transport = httpx2.MockTransport(
        lambda request: httpx2.Response(200, json=reply(json.loads(request.content)))
    )
    return httpx2.AsyncClient(transport=transport)


def pieces(content):
    """Texts and images' addresses."""
    parts = content if isinstance(content, list) else [{"text": content}]
    return [piece for part in parts if (piece := part.get("text") or part.get("image_url", {}).get("url"))]


def chat_says(messages):
    """Each message's role and content, and each of its calls with the result."""
    results = {m["tool_call_id"]: pieces(m["content"]) for m in messages if m["role"] == "tool"}
    return [
        (
            message["role"],
            pieces(message.get("content")),
            [
                (call["function"]["name"], json.loads(call["function"]["arguments"]), results[call["id"]])
                for call in message.get("tool_calls", [])
            ],
        )
        for message in messages
        if message["role"] != "tool"
    ]


def blocks(content):
    """Anthropic's, without the fields that say nothing."""
    listed = [{"type": "text", "text": content}] if isinstance(content, str) else content
    whole = (
        block | {"content": blocks(block.get("content", []))} for block in listed if block.get("text") != ""
    )
    return [{name: value for name, value in block.items() if value} for block in whole]


def request_says(request):
    system = "\n\n".join(block["text"] for block in blocks(request.get("system", "")))
    return system, [(m["role"], block) for m in request["messages"] for block in blocks(m["content"])]


def gemini_says(contents):
    """Results come in the order of their calls here, since ADK leaves out its own ids."""
    said = []
    for content in contents:
        parts = [part for part in content.parts if not part.thought]
        if results := [part.function_response for part in parts if part.function_response]:
            by_id = {result.id: json.dumps(result.response, separators=(",", ":")) for result in results}
            role, texts, calls = said.pop()
            said.append((role, texts, [(c.name, c.args, [by_id[c.id]]) for c in calls]))
        else:
            texts = [PNG_URL if part.inline_data else part.text for part in parts if not part.function_call]
            calls = [part.function_call for part in parts if part.function_call]
            said.append(("user" if content.role == "user" else "assistant", texts, calls))
    return said


async def test_adk(stack, name, seed):
    script, service, whose = Script(seed), CellqSessionService(stack.url), {"user_id": "u", "session_id": "s"}
    cell, compared, done = service.cell(app_name=f"a{name}", **whose), [], set()

    def look(of: str):
        return {"found": of}

    def pay(of: str):
        return {"paid": of}

    def order(of: str):
        return {"pending": of}

    class Model(BaseLlm):
        async def generate_content_async(self, llm_request, stream=False):
            last = llm_request.contents[-1].parts[0].function_response
            # For the one request that follows a late result, ADK cuts off all that was said since its call.
            if not is_late:
                compared.append((chat_says(await cell.context()), gemini_says(llm_request.contents)))
            calls = [
                Part(function_call=FunctionCall(id=call_id, name=tool, args={"of": script.word("thing")}))
                for tool, call_id in script.tools(["look", "pay", "order"], last)
                if not is_late
            ]
            said = [Part(text=script.word("answer"))]
            parts = script.maybe(Part(text="Hm.", thought=True)) + (
                script.maybe(*said) + calls if calls else said
            )
            yield LlmResponse(content=Content(role="model", parts=parts))

    class Summarizer(BaseLlm):
        async def generate_content_async(self, llm_request, stream=False):
            done.add("compaction")
            yield LlmResponse(content=Content(role="model", parts=[Part(text=script.word("summary"))]))

    tools = [look, FunctionTool(pay, require_confirmation=True), LongRunningFunctionTool(order)]
    compaction = EventsCompactionConfig(
        summarizer=LlmEventSummarizer(Summarizer(model="s")), compaction_interval=4, overlap_size=seed % 2
    )
    agent = AdkAgent(name="shop", model=Model(model="m"), tools=tools)
    app = App(name=f"a{name}", root_agent=agent, events_compaction_config=compaction)
    runner = AdkRunner(app=app, session_service=service, auto_create_session=True)
    invocations, orders = [], []

    async def run(*parts):
        message = Content(role="user", parts=parts)
        events = [event async for event in runner.run_async(**whose, new_message=message)]
        calls = [call for event in events for call in event.get_function_calls()]
        orders.extend(call for call in calls if call.name == "order")
        if asked := [call for call in calls if call.name == "adk_request_confirmation"]:
            done.add("confirmation")
            await run(*(result(call, {"confirmed": script.random() < 0.7}) for call in asked))
        return events[0].invocation_id

    def result(call, response):
        return Part(function_response=FunctionResponse(id=call.id, name=call.name, response=response))

    for step in range(14):
        if is_late := bool(orders) and script.random() < 0.4:
            done.add("late result")
            await run(result(orders.pop(script.randrange(len(orders))), {"delivered": step}))
        elif step % 5 == 4:
            target = script.choice(invocations[-3:])
            await runner.rewind_async(**whose, rewind_before_invocation_id=target)
            done.add("rewind")
            orders.clear()
        else:
            image = Part.from_bytes(data=PNG, mime_type="image/png")
            invocations.append(await run(Part(text=script.word("question")), *script.maybe(image)))
    assert done == {"compaction", "confirmation", "late result", "rewind"}
    for context, sent in compared:
        assert context == sent


async def test_pydantic_ai(stack, name, seed):
    script, sent, kinds = Script(seed), [], set()
    returns = {
        "text": lambda: script.word("found"),
        "picture": lambda: ["Here it is.", BinaryContent(PNG, media_type="image/png")],
        "record": lambda: {
            "kind": script.choice(["binary", "image-url", "text-content"]),
            "url": "https://a.test",
        },
        "link": lambda: [
            ImageUrl("https://a.test/thé.png"),
            {"kind": "image-url", "url": "https://a.test/b.png", "media_type": "image/png"},
        ],
        "nothing": lambda: "",
    }

    def reply(request):
        sent.append(request)
        has_results = request["messages"][-1]["content"][0]["type"] == "tool_result"
        calls = [
            {"type": "tool_use", "id": call_id, "name": "look", "input": {"what": what}}
            for what, call_id in script.tools([*returns, "failure"], has_results)
        ]
        thinking = {
            "type": "thinking",
            "thinking": script.word("thought"),
            "signature": script.word("signed"),
        }
        content = script.maybe(thinking) + script.maybe(
            {"type": "redacted_thinking", "data": script.word("d")}
        )
        said = [{"type": "text", "text": script.word("answer")}]
        return {
            "id": script.word("msg_"),
            "type": "message",
            "role": "assistant",
            "model": request["model"],
            "content": content + (script.maybe(*said) + calls if calls else said),
            "stop_reason": "tool_use" if calls else "end_turn",
            "usage": {"input_tokens": 1, "output_tokens": 1},
        }

    async def look(what: str):
        if what == "failure":
            raise ModelRetry("Try another.")
        return returns[what]()

    anthropic = AsyncAnthropic(api_key="none", base_url=NOWHERE, http_client=answering(reply))
    model = AnthropicModel("claude-scripted", provider=AnthropicProvider(anthropic_client=anthropic))
    agent = Agent(model, system_prompt=["Be kind."] * (seed % 2), tools=[look], retries=50)
    async with AsyncClient(stack.redis_url, workspace=name) as client:
        store = CellqConversationStore(client)
        for step in range(8):
            prompt = [script.word("question"), *script.maybe(BinaryContent(PNG, media_type="image/png"))]
            ran = await agent.run(
                prompt,
                conversation=await store.load("chat") or Conversation(conversation_id="chat"),
                instructions=script.choice([None, "Be brief.", "Be exact."]) if step > 4 else "Be brief.",
                model_settings={"max_tokens": 2048, "thinking": script.choice(["low", False])},
            )
            await store.save(ran)
            system, said = request_says(await store.cell("chat").context(format="anthropic"))
            sent_system, sent_said = request_says(sent[-1])
            kinds |= {block["type"] for _, block in said}
            # Thinking that was signed under other instructions is left out.
            if step > 4:
                said, sent_said = (
                    [e for e in each if "thinking" not in e[1]["type"]] for each in (said, sent_said)
                )
            assert system == sent_system
            assert said[: len(sent_said)] == sent_said
            assert [block.get("text") for _, block in said[len(sent_said) :]][-1] == ran.output
    assert {"thinking", "redacted_thinking", "tool_result", "image"} <= kinds


async def test_openai_agents(stack, name, seed):
    script, session, sent, thoughts = Script(seed), CellqSession(name, stack.url), [], []

    def reply(request):
        sent.append(request["messages"])
        calls = [
            {"id": call_id, "type": "function", "function": {"name": tool, "arguments": '{"of": "tea"}'}}
            for tool, call_id in script.tools(["look", "fail"], sent[-1][-1]["role"] == "tool")
        ]
        thinking = script.maybe(
            {"type": "thinking", "thinking": script.word("t"), "signature": script.word("s")}
        )
        thoughts.extend(thinking)
        # As LiteLLM answers for Claude.
        message = {"role": "assistant", "tool_calls": calls or None, "thinking_blocks": thinking}
        message["content"] = script.word("answer") if not calls or script.random() < 0.5 else None
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}
        return {"id": "c", "object": "chat.completion", "created": 0, "model": "claude", "choices": [choice]}

    @function_tool
    async def look(of: str):
        return script.choice([f"Some {of}", {"type": "text", "price": 3}, ["a", "b"]])

    @function_tool
    async def fail(of: str):
        raise ValueError(f"No {of}")

    openai = AsyncOpenAI(api_key="none", base_url=NOWHERE, http_client=answering(reply))
    agent = OpenAIAgent(name="shop", model=OpenAIChatCompletionsModel("claude", openai), tools=[look, fail])
    async with AsyncClient(stack.url) as client:
        for _ in range(8):
            parts = [{"type": "input_text", "text": script.word("question")}]
            parts += script.maybe({"type": "input_image", "image_url": PNG_URL})
            prompt = script.choice([script.word("question"), [{"role": "user", "content": parts}]])
            config = RunConfig(tracing_disabled=True)
            ran = await Runner.run(agent, prompt, session=session, run_config=config, max_turns=50)
            answer = {"role": "assistant", "content": ran.final_output}
            assert chat_says(await client.cell(name).context()) == chat_says([*sent[-1], answer])
        _, said = request_says(await client.cell(name).context(format="anthropic"))
    assert [block for _, block in said if block["type"] == "thinking"] == thoughts != []


async def test_langchain(stack, name, seed):
    script, saver, thoughts = Script(seed), CellqSaver(stack.url), []
    cell = Client(stack.url).cell(saver.cell_id(name))

    def model(state):
        asked = script.tools(["look", "fail"], state["messages"][-1].type == "tool")
        calls = [{"id": call_id, "name": tool, "args": {"of": "tea"}} for tool, call_id in asked]
        text = script.word("answer")
        thinking = {"type": "thinking", "thinking": script.word("t"), "signature": script.word("s")}
        uses = [{"type": "tool_use", "id": c["id"], "name": c["name"], "input": c["args"]} for c in calls]
        about = {"model_provider": "anthropic"}
        as_claude = AIMessage(
            [thinking, {"type": "text", "text": text}, *uses], tool_calls=calls, response_metadata=about
        )
        content = script.choice([text, [text], as_claude.content, as_claude.content_blocks])
        if content not in (text, [text]):
            thoughts.append(thinking)
        return {"messages": [AIMessage(content, tool_calls=calls, response_metadata=about)]}

    async def look(of: str):
        """Look."""
        return script.choice([f"Some {of}", {"price": 3}, [{"type": "text", "text": of}]])

    async def fail(of: str):
        """Fail."""
        raise ValueError(f"No {of}")

    builder = (
        StateGraph(MessagesState).add_node(model).add_node(ToolNode([look, fail], handle_tool_errors=True))
    )
    builder.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge(
        "tools", "model"
    )
    graph, messages = builder.compile(checkpointer=saver), []
    for step in range(8):
        image = {"type": "image", "base64": b64encode(PNG).decode(), "mime_type": "image/png"}
        text = script.word("question")
        asked = script.choice([("user", text), HumanMessage([{"type": "text", "text": text}, image])])
        changes = [] if step else [SystemMessage("Be kind.")]
        changes += script.maybe(RemoveMessage(messages[-1].id)) if step > 4 else []
        messages = (await graph.ainvoke({"messages": [*changes, asked]}, on(name)))["messages"]
        assert chat_says(cell.context()) == chat_says(convert_to_openai_messages(messages))
        # After a removal, thinking that may have followed what is gone is left out.
        if step == 4:
            _, said = request_says(cell.context(format="anthropic"))
            assert [block for _, block in said if block["type"] == "thinking"] == thoughts != []
