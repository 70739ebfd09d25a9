"""`chat_signals` on the objects that the OpenAI and Anthropic SDKs build from a loopback server's replies."""

import copy
import json
import math
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import openai
import pytest

from dial_nb import DialError, Recorder, chat_signals, read_log

anthropic = pytest.importorskip("anthropic")
pytestmark = pytest.mark.filterwarnings("error", "ignore::ResourceWarning")

MESSAGES = [{"role": "user", "content": "Where is order 7?"}]
ALTERNATIVES = [{"token": text, "bytes": list(text.encode()), "logprob": -1.5} for text in ("Let", "I", "One")]
TOKENS = [
    {"token": text, "bytes": list(text.encode()), "logprob": logprob, "top_logprobs": ALTERNATIVES}
    for text, logprob in (("Let", -1.5), (" me", -0.25), (" look", -0.5))
]
ARGUMENT_FRAGMENTS = ['{"order"', ": 7}"]
COUNTS = {"step_count": 0, "evidence_count": 0, "num_available_actions": 0, "is_finish": 0}
EXPECTED = COUNTS | {"prompt_tokens": 1200, "reply_tokens": 90, "reasoning_tokens": 70, "tool": "track"}
LOGPROB_SIGNALS = {
    "token_entropy": math.log(3),
    "confidence": math.exp(-2.25),
    "mean_logprob": -0.75,
    "min_logprob": -1.5,
}


def build_chat_replies():
    usage = {"prompt_tokens": 1200, "completion_tokens": 90, "total_tokens": 1290}
    usage |= {"prompt_tokens_details": {"cached_tokens": 1024}, "completion_tokens_details": {"reasoning_tokens": 70}}
    header = {"id": "1", "created": 0, "model": "model"}
    call = {"id": "1", "type": "function", "function": {"name": "track", "arguments": "".join(ARGUMENT_FRAGMENTS)}}
    message = {"role": "assistant", "content": "Let me look", "tool_calls": [call]}
    choice = {"index": 0, "message": message, "logprobs": {"content": TOKENS}, "finish_reason": "tool_calls"}
    call_deltas = [call | {"function": {"name": "track", "arguments": ""}}]
    call_deltas += [{"function": {"arguments": text}} for text in ARGUMENT_FRAGMENTS]
    choices = [
        {"delta": {"role": "assistant", "content": ""}},
        *({"delta": {"content": token["token"]}, "logprobs": {"content": [token]}} for token in TOKENS),
        *({"delta": {"tool_calls": [delta | {"index": 0}]}} for delta in call_deltas),
        {"delta": {}, "finish_reason": "tool_calls"},
    ]
    chunks = [*({"choices": [item | {"index": 0}]} for item in choices), {"choices": [], "usage": usage}]
    body = header | {"object": "chat.completion", "choices": [choice], "usage": usage}
    return body, [header | {"object": "chat.completion.chunk"} | chunk for chunk in chunks]


def build_responses_replies():
    usage = {"input_tokens": 1200, "output_tokens": 90, "total_tokens": 1290}
    usage |= {"input_tokens_details": {"cached_tokens": 1024}, "output_tokens_details": {"reasoning_tokens": 70}}
    text = {"type": "output_text", "text": "Let me look", "annotations": [], "logprobs": TOKENS}
    items = [
        {"id": "a", "type": "reasoning", "summary": [{"type": "summary_text", "text": "Let me look it up"}]},
        {"id": "b", "type": "clock_call", "call_id": "1"},
        {"id": "c", "type": "clock_call_output", "call_id": "1"},
        {"id": "d", "type": "message", "role": "assistant", "status": "completed", "content": [text]},
        {"id": "e", "type": "function_call", "call_id": "2", "name": "track", "arguments": '{"order": 7}'},
    ]
    body = {"id": "1", "object": "response", "status": "completed", "output": items, "usage": usage, "error": None}
    events = [{"type": "response.created", "response": body | {"status": "in_progress", "output": [], "usage": None}}]
    for index, item in enumerate(items):
        event = {"output_index": index, "item": item}
        events += [event | {"type": f"response.output_item.{stage}"} for stage in ("added", "done")]
    events.append({"type": "response.completed", "response": body})
    return body, [event | {"sequence_number": index} for index, event in enumerate(events)]


def build_anthropic_replies():
    prompt_usage = {"input_tokens": 76, "cache_read_input_tokens": 1024, "cache_creation_input_tokens": 100}
    reply_usage = {"output_tokens": 90, "output_tokens_details": {"thinking_tokens": 70}}
    blocks = [
        {"type": "thinking", "thinking": "Hmm", "signature": ""},
        {"type": "text", "text": "Let me look"},
        {"type": "tool_use", "id": "1", "name": "track", "input": {"order": 7}},
    ]
    deltas = [
        [{"type": "thinking_delta", "thinking": "Hmm"}, {"type": "signature_delta", "signature": "x"}],
        [{"type": "text_delta", "text": token["token"]} for token in TOKENS],
        [{"type": "input_json_delta", "partial_json": text} for text in ARGUMENT_FRAGMENTS],
    ]
    header = {"id": "1", "type": "message", "role": "assistant", "model": "model"}
    start = header | {"content": [], "stop_reason": None, "usage": prompt_usage | {"output_tokens": 1}}
    events = [{"type": "message_start", "message": start}, {"type": "ping"}]
    for index, (block, empty) in enumerate(zip(blocks, [{"thinking": ""}, {"text": ""}, {"input": {}}], strict=True)):
        events.append({"type": "content_block_start", "index": index, "content_block": block | empty})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas[index]]
        events.append({"type": "content_block_stop", "index": index})
    events += [{"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": reply_usage}]
    body = header | {"content": blocks, "stop_reason": "tool_use", "usage": prompt_usage | reply_usage}
    return body, [*events, {"type": "message_stop"}]


REPLY_BUILDERS = {
    "completions": build_chat_replies,
    "responses": build_responses_replies,
    "messages": build_anthropic_replies,
}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body, events = REPLY_BUILDERS[self.path.rpartition("/")[2]]()
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream" if request.get("stream") else "application/json")
        self.end_headers()
        names = (f"event: {event['type']}\n" if "type" in event else "" for event in events)
        stream = "".join(f"{name}data: {json.dumps(event)}\n\n" for name, event in zip(names, events, strict=True))
        self.wfile.write((stream if request.get("stream") else json.dumps(body)).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def endpoints():
    "The SDK resource, its request arguments and the name of its final object's getter, by API."
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        options = {"base_url": f"http://127.0.0.1:{server.server_port}", "api_key": "none", "max_retries": 0}
        with openai.OpenAI(**options) as client, anthropic.Anthropic(**options) as anthropic_client:
            yield {
                "completions": (client.chat.completions, {"messages": MESSAGES}, "get_final_completion"),
                "responses": (client.responses, {"input": MESSAGES}, "get_final_response"),
                "messages": (anthropic_client.messages, {"messages": MESSAGES, "max_tokens": 99}, "get_final_message"),
            }
        server.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize("api", REPLY_BUILDERS)
def test_every_form_of_a_reply_gives_the_same_signals(api, endpoints):
    resource, arguments, getter_name = endpoints[api]
    body, events = REPLY_BUILDERS[api]()
    forms = {"json": body, "json events": events, "object": resource.create(model="model", **arguments)}
    forms["events"] = list(resource.create(model="model", stream=True, **arguments))
    forms["dumped events"] = [event.model_dump() for event in forms["events"]]
    with resource.stream(model="model", **arguments) as stream:
        forms["helper events"] = list(stream)
        forms["final object"] = getattr(stream, getter_name)()
    expected = EXPECTED | (dict.fromkeys(LOGPROB_SIGNALS) if api == "messages" else LOGPROB_SIGNALS)
    original = copy.deepcopy((body, events))
    for name, response in forms.items():
        assert chat_signals(response) == pytest.approx(expected), name
    assert (body, events) == original


@pytest.mark.slow
@pytest.mark.parametrize("api", REPLY_BUILDERS)
def test_an_unread_stream_is_rejected_and_stays_readable(api, endpoints):
    resource, arguments, _ = endpoints[api]
    stream = resource.create(model="model", stream=True, **arguments)
    with pytest.raises(DialError, match="a list of all the events of a stream; got Stream"):
        chat_signals(stream)
    assert chat_signals(list(stream))["tool"] == "track"


@pytest.mark.parametrize("api", REPLY_BUILDERS)
def test_a_stream_that_ends_early_is_rejected(api):
    _, events = REPLY_BUILDERS[api]()
    for length in range(len(events) - 1):
        with pytest.raises(DialError):
            chat_signals(events[:length])


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        ({"output": [], "status": "queued"}, "queued"),
        ({"output": [], "status": "failed", "error": {"message": "overloaded"}}, "overloaded"),
        ({"type": "error", "error": {"type": "overloaded_error"}}, "overloaded_error"),
        ("Let me look", "got str"),
    ],
)
def test_a_failure_is_rejected_with_its_cause(response, cause):
    with pytest.raises(DialError, match=cause):
        chat_signals(response)


@pytest.mark.parametrize(
    ("item", "tool"),
    [
        ({"type": "web_search_call"}, "(none)"),
        ({"type": "mcp_call", "name": "search", "output": "7"}, "(none)"),
        ({"type": "mcp_approval_request", "name": "search"}, "search"),
        ({"type": "custom_tool_call", "call_id": "1", "name": "sql", "input": "SELECT 1"}, "sql"),
        ({"type": "computer_call", "call_id": "1"}, "computer"),
    ],
)
def test_only_a_call_that_awaits_the_agent_continues_the_episode(item, tool):
    signals = chat_signals({"output": [item]})
    assert (signals["tool"], signals["is_finish"]) == (tool, tool == "(none)")


def test_a_final_event_without_output_uses_the_finished_items():
    body, events = build_responses_replies()
    assert chat_signals([*events[:-1], events[-1] | {"response": body | {"output": None}}]) == chat_signals(body)


def test_interleaved_choices_and_reasoning_match_the_whole_completion():
    messages = [{"reasoning_content": "Two and two", "content": "It is four"}, {"content": "Surely it is five"}]
    usage = {"prompt_tokens": 9, "completion_tokens": 30}
    chunks = [
        {
            "choices": [
                {"index": index, "delta": {name: text[position : position + 1] for name, text in message.items()}}
            ]
        }
        for position in range(20)
        for index, message in reversed(list(enumerate(messages)))
    ]
    chunks += [{"choices": [{"index": index, "finish_reason": "stop"}], "usage": usage} for index in (0, 1)]
    signals = chat_signals(chunks)
    assert signals == chat_signals({"choices": [{"message": message} for message in messages], "usage": usage})
    assert 0 < signals["reasoning_tokens"] < signals["reply_tokens"] < 30


def test_an_agent_without_logprobs_records_usable_signals(tmp_path):
    recorder, (body, _) = Recorder(tmp_path / "trial.jsonl", seed=0), build_anthropic_replies()
    for episode in range(40):
        body["usage"]["output_tokens"], body["content"][2]["name"] = 80 + episode * 7 % 11, "ab"[episode % 2]
        recorder.decide(episode, chat_signals(body))
        recorder.outcome(episode, episode % 3 == 0)
    log = read_log(recorder.path)
    assert "reply_tokens" in log.signals and log.categories == ["tool"]
