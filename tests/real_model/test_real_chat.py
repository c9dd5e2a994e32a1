"""The model is tiny: these test the protocol against real servers, not its intelligence."""

import asyncio
from contextlib import aclosing

import pytest

from jalon.providers.models.chat import ChatModel
from jalon.providers.models.errors import AccessDenied, ContextTooLong, UnknownModel
from jalon.providers.models.messages import Message, ToolDefinition

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = ToolDefinition("get_weather", "Get the weather in a city.", CITY)
QUESTION = Message("user", "What is the weather in Paris?")


def ask(url, key, name, messages):
    async def scenario():
        async with aclosing(ChatModel(url, key)) as model:
            return await model.reply(agent="Main", model=name, messages=messages, tools=[WEATHER])

    return asyncio.run(scenario())


def test_a_real_model_calls_a_tool_and_uses_its_result(real_model):
    async def choose():
        async with aclosing(ChatModel(real_model.url, real_model.api_key)) as model:
            return await model.choose("litellm:smol")

    name = asyncio.run(choose())
    assert name == real_model.name
    first = ask(real_model.url, real_model.api_key, name, [QUESTION])
    (call,) = first.tool_calls
    assert (call.name, call.arguments) == ("get_weather", {"city": "Paris"})
    assert first.usage.input_tokens > first.usage.output_tokens > 0
    result = Message("tool", "17 degrees", tool_call_id=call.id)
    assert "17" in ask(real_model.url, real_model.api_key, name, [QUESTION, first.message, result]).text


def test_real_refusals_are_told_apart(real_model):
    with pytest.raises(AccessDenied):
        ask(real_model.url, "sk-wrong-key", real_model.name, [QUESTION])
    with pytest.raises(UnknownModel):
        ask(real_model.url, real_model.api_key, "absent", [QUESTION])
    for url in (real_model.url, real_model.direct_url):
        with pytest.raises(ContextTooLong):
            ask(url, real_model.api_key, real_model.name, [Message("user", "word " * 5000)])
