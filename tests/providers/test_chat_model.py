import asyncio
import logging
import socket
import time
import traceback
from contextlib import aclosing
from email.utils import formatdate

import msgspec
import pytest
from support import model_server as faults
from support.model_server import HangUp, Held, ModelServer, Response, call, error, reply

from jalon.providers.models import errors
from jalon.providers.models.chat import ChatModel
from jalon.providers.models.messages import Message, Reply, ToolCall, ToolDefinition, Usage

KEY = "sk-live/0123456789"
HELLO = [Message("user", "Hello")]


def ask(url, messages=HELLO, tools=(), key=KEY, **options):
    async def scenario():
        async with aclosing(ChatModel(url, key, **options)) as model:
            return await model.reply(agent="Main", model="m", messages=messages, tools=tools)

    return asyncio.run(scenario())


def answer_to(answer, messages=HELLO):
    with ModelServer([answer]) as server:
        return ask(server.url, messages)


def failure_of(answer):
    with ModelServer([answer]) as server, pytest.raises(errors.ModelError) as raised:
        ask(server.url)
    assert len(server.requests) == 1
    return raised.value


def choose(name, models):
    async def scenario():
        async with aclosing(ChatModel(server.url, KEY)) as model:
            return await model.choose(name)

    with ModelServer(models=models) as server:
        return asyncio.run(scenario())


def test_a_tool_call_and_its_result_make_the_round_trip():
    tool = ToolDefinition("Read", "Read a file.", {"type": "object"})
    with ModelServer([reply(call("Read", {"file_path": "é"}, id="c1"), tokens=(7, 3)), "Done"]) as server:
        first = ask(server.url, tools=[tool])
        second = ask(server.url, [*HELLO, first.message, Message("tool", "text", tool_call_id="c1")])
    assert first == Reply("", (ToolCall("c1", "Read", {"file_path": "é"}),), Usage(7, 3))
    assert second.text == "Done"
    assert server.requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert server.requests[0].tool_names == ["Read"]
    assert "tools" not in server.requests[1].body
    assert server.requests[1].messages[1:] == [
        {"role": "assistant", "content": None, "tool_calls": [call("Read", '{"file_path": "é"}', id="c1")]},
        {"role": "tool", "content": "text", "tool_call_id": "c1"},
    ]


def test_values_are_stored_compactly_and_come_back_equal():
    assert msgspec.json.encode(Reply("Hi")) == b'{"text":"Hi"}'
    whole = Reply("Hi", (ToolCall("1", "Bash", {"a": [1, None]}),), Usage(1, 2))
    for value in (whole, whole.message):
        assert msgspec.json.decode(msgspec.json.encode(value), type=type(value)) == value


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (faults.RATE_LIMIT, errors.Unavailable),
        (faults.HTML_PAGE, errors.Retryable),
        (faults.NO_CHOICES, errors.Retryable),
        (faults.CUT_OFF_ARGUMENTS, errors.Retryable),
        (HangUp(), errors.Unavailable),
        (Response("<html>Bad Gateway</html>", 502), errors.Unavailable),
        (error(200, "upstream overloaded"), errors.Retryable),
        (reply(call("Bash", {"command": "git checkout"}), finish_reason="length"), errors.Retryable),
        (reply(call("Bash", "[1]")), errors.Retryable),
        (reply(call("Bash", '{"timeout": NaN}')), errors.Retryable),
        (reply(call("", {})), errors.Retryable),
        (reply(text="Half of", finish_reason="error"), errors.Retryable),
        (reply(text=" \n"), errors.EmptyReply),
        (reply(text="Half of", finish_reason="length"), errors.ReplyTooLong),
        (reply(text="Half of", finish_reason="content_filter"), errors.RequestRefused),
        (error(401, "Wrong key"), errors.AccessDenied),
        (error(400, "No connected db."), errors.AccessDenied),
        (Response({"error": {"code": "insufficient_quota"}}, 429), errors.AccessDenied),
        (error(404, "The model `m` does not exist"), errors.UnknownModel),
        (error(400, "litellm.ContextWindowExceededError: too long"), errors.ContextTooLong),
        (Response({"error": {"type": "exceed_context_size_error"}}, 400), errors.ContextTooLong),
        (error(422, "Bad schema"), errors.RequestRefused),
        (reply(text="Half of", finish_reason="insufficient_system_resource"), errors.Retryable),
        (reply(text="Half of", finish_reason="model_length"), errors.ReplyTooLong),
        (reply(text="Half of", finish_reason="SAFETY"), errors.RequestRefused),
        (Response({"error": {"code": 402, "message": "Add funds"}}), errors.AccessDenied),
        (Response({"choices": [{"message": {"content": "Ha"}, "error": {"code": 503}}]}), errors.Unavailable),
        (error(400, "Your credit balance is too low"), errors.AccessDenied),
        (error(429, "Request too large for gpt-5: Limit 30000, Requested 51000"), errors.ContextTooLong),
        (error(429, "Too many tokens, please wait"), errors.Unavailable),
        (error(400, "Invalid 'user': string too long. Expected a string of 64"), errors.RequestRefused),
        (error(400, "Invalid 'messages[1].content': string too long. Expected a string of 9"), errors.ContextTooLong),
        (error(400, "input length and `max_tokens` exceed context limit: 9 + 9 > 10"), errors.ContextTooLong),
        (error(400, "The input (9 tokens) is longer than the model's context length"), errors.ContextTooLong),
        (error(400, "Input tokens exceed the configured limit of 9"), errors.ContextTooLong),
        (error(400, "The input token count exceeds the maximum number of tokens allowed"), errors.ContextTooLong),
        (error(500, "Context size has been exceeded."), errors.ContextTooLong),
        (error(400, "This model's maximum prompt length is 9"), errors.ContextTooLong),
        (error(429, "Your prepayment credits are depleted."), errors.AccessDenied),
        (error(429, "Budget has been exceeded! Current cost: 9"), errors.AccessDenied),
        (error(500, "tools param requires --jinja flag"), errors.RequestRefused),
        (Response({"error": {"type": "overloaded_error"}}), errors.Unavailable),
        (Response({"error": {"type": "not_found_error", "message": "model: x"}}, 404), errors.UnknownModel),
        (error(400, "Current length is 20 while limit is 10"), errors.ContextTooLong),
        (error(400, "Input is too long for requested model."), errors.ContextTooLong),
        (error(422, "`inputs` tokens + `max_new_tokens` must be <= 9"), errors.ContextTooLong),
    ],
)
def test_an_error_is_never_an_answer_and_is_tried_once(answer, expected):
    assert type(failure_of(answer)) is expected


def test_a_failed_reply_still_reports_the_tokens_it_cost():
    assert failure_of(reply(text="Half", finish_reason="length", tokens=(9, 4))).usage == Usage(9, 4)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7"}, 7),
        ({"llm_provider-retry-after": "1.5"}, 1.5),
        ({"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        ({"Retry-After": "soon"}, None),
        ({"Retry-After": "inf"}, None),
        ({}, None),
    ],
)
def test_the_wait_that_a_server_asks_for_is_passed_on(headers, seconds):
    assert failure_of(error(429, "Slow down", headers)).retry_after == seconds


@pytest.mark.parametrize(
    ("body", "seconds"),
    [
        ("Please try again in 1.5s. Visit", 1.5),
        ("Please try again in 6m0s.", 360),
        ("Please try again in 20ms", 0.02),
        ("Please retry after 20 seconds.", 20),
        ([{"error": {"details": [{"retryDelay": "37s"}]}}], 37),
        ({"error": {"metadata": {"retry_after_seconds": 9}}}, 9),
        ("Try again in a while.", None),
    ],
)
def test_so_is_one_that_it_gives_in_the_body(body, seconds):
    assert failure_of(Response(body, 429)).retry_after == seconds


def test_a_wait_given_as_a_date_becomes_seconds():
    headers = {"Retry-After": formatdate(time.time() + 100, usegmt=True)}
    assert 80 < failure_of(error(503, "Down", headers)).retry_after <= 100


def test_a_silent_or_absent_server_may_be_retried():
    with ModelServer([Held("late")]) as server, pytest.raises(errors.Retryable, match=r"within 0\.1 s"):
        ask(server.url, timeout_seconds=0.1)
    with socket.socket() as deaf, pytest.raises(errors.Retryable, match="ConnectError"):
        deaf.bind(("127.0.0.1", 0))
        ask(f"http://127.0.0.1:{deaf.getsockname()[1]}")


def test_ids_that_are_missing_or_repeated_become_unique_in_the_conversation():
    earlier = Message("assistant", tool_calls=(ToolCall("old", "Read"),))
    nameless = {"function": {"name": "Read", "arguments": {"as": "object"}}}
    answer = reply(call("Read", id="a"), call("Read", "", id="a"), call("Read", id="old"), nameless)
    calls = answer_to(answer, [*HELLO, earlier]).tool_calls
    assert calls[0].id == "a"
    assert len({"", "old", *(c.id for c in calls)}) == 6
    assert [c.arguments for c in calls] == [{}, {}, {}, {"as": "object"}]


def test_lone_surrogates_are_replaced_both_ways():
    with ModelServer([reply(call("Write", {"content": "b\ud83d"}), text="a\udc00")]) as server:
        answer = ask(server.url, [Message("user", "c\udcff")])
    assert (answer.text, answer.tool_calls[0].arguments) == ("a\ufffd", {"content": "b\ufffd"})
    assert server.requests[0].messages[0]["content"] == "c\ufffd"


def test_content_in_parts_gives_its_text_without_the_thinking():
    parts = [{"type": "thinking", "thinking": "Hmm"}, {"type": "text", "text": "Yes"}]
    assert answer_to(reply(text=parts)).text == "Yes"


@pytest.mark.parametrize(
    "echo",
    [
        error(401, f"Bad key {KEY}"),
        error(500, "x" * 390 + KEY),
        Response('{"detail": "' + KEY.replace("/", "\\/") + '"}', 400),
        Response(f"<p>{KEY}</p>"),
        Response("", 302, {"Location": f"/login?key={KEY}"}),
    ],
)
def test_an_echoed_key_reaches_no_error_or_log(echo, caplog):
    with caplog.at_level(logging.INFO):
        failure = failure_of(echo)
    assert KEY[:7] not in "".join(traceback.format_exception(failure)) + repr(failure) + caplog.text


def test_the_key_reaches_no_reply_or_repr():
    assert KEY not in repr(answer_to(reply(call("Bash", {"command": KEY}), text=KEY)))
    assert KEY not in repr(ChatModel("http://127.0.0.1", KEY))


def test_the_key_does_not_follow_a_redirect():
    with ModelServer(["stolen"]) as other:
        failure = failure_of(Response("", 307, {"Location": f"{other.url}/v1/chat/completions"}))
    assert other.url in str(failure)
    assert not other.requests


@pytest.mark.parametrize(
    ("url", "key"),
    [
        ("localhost:4000", KEY),
        (f"http://me:{KEY}@127.0.0.1", ""),
        ("http://127.0.0.1:x", ""),
        ("http://127.0.0.1", f"{KEY}\nx"),
    ],
)
def test_an_unusable_address_or_key_is_refused_unquoted(url, key):
    with pytest.raises(errors.InvalidEndpoint) as raised:
        ChatModel(url, key)
    assert KEY not in str(raised.value)


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_an_address_works_with_or_without_its_version(suffix):
    with ModelServer(["Hi"]) as server:
        assert ask(server.url + suffix, key=None).text == "Hi"
    assert "authorization" not in server.requests[0].headers


@pytest.mark.parametrize(
    ("name", "chosen"),
    [
        (None, "gpt-mini"),
        ("gpt", "gpt"),
        ("haiku", "Claude-Haiku-4"),
        ("litellm:haiku", "Claude-Haiku-4"),
        ("llama3", "llama3:latest"),
        ("openai/new", "openai/new"),
        ("gpt-5", "openai/gpt-5"),
        ("o9", "o9-2030-01-01"),
        ("gpt-6", "gpt-6"),
        ("gpt-7", "gpt-7-europe"),
        ("not-listed-1", "not-listed-1"),
    ],
)
def test_a_name_means_the_exact_model_or_the_first_that_contains_it(name, chosen):
    listed = ["openai/*", "gpt-mini", "gpt", "Claude-Haiku-4", "haiku-3", "llama3.1:8b", "llama3:latest"]
    listed += ["openai/gpt-5-pro", "openai/gpt-5", "o9-mini", "o9-2030-01-01", "gpt-6-pro", "gpt-6.1", "gpt-7-europe"]
    assert choose(name, listed) == chosen


async def test_a_name_that_the_server_refuses_is_answered_with_the_known_ones():
    with ModelServer([error(404, "model not found")], models=["sonnet", "haiku"]) as server:
        async with aclosing(ChatModel(server.url)) as model:
            with pytest.raises(errors.UnknownModel, match="sonnet, haiku"):
                await model.reply(agent="Main", model=await model.choose("opus"), messages=HELLO)


async def test_a_server_without_tls_is_no_outage():
    with ModelServer([]) as server:
        async with aclosing(ChatModel(server.url.replace("http:", "https:"))) as model:
            with pytest.raises(errors.InvalidEndpoint, match="TLS"):
                await model.choose("a")


@pytest.mark.parametrize("status", [400, 401, 500])
def test_an_exact_name_needs_no_list_that_works(status):
    assert choose("gpt-5", error(status, "No.")) == "gpt-5"


@pytest.mark.parametrize("listing", [Response("Not Found", 404), faults.HTML_PAGE, []])
def test_without_a_list_a_name_is_taken_as_it_is(listing):
    assert choose("litellm:mine", listing) == "mine"
    with pytest.raises(errors.UnknownModel, match="--model"):
        choose(None, listing)


def test_a_list_that_is_down_is_not_taken_for_no_list():
    with pytest.raises(errors.Retryable):
        choose("haiku", error(503, "Starting"))
