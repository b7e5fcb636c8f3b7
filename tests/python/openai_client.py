"""Calls a server through the openai package, which checks each response against its own types.

Usage: openai_client.py BASE_URL SCRIPTED_URL. The key is OPENAI_API_KEY. The first has the tiny Llama, and the second
gives the replies of serve_spec.lua.
"""

import asyncio
import json
import sys

import openai

client = openai.OpenAI(base_url=sys.argv[1], max_retries=0, _strict_response_validation=True)
MODEL = client.models.list().data[0].id
HELLO = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
ENDLESS = {"ignore_eos": True, "return_token_ids": True}


def check_models() -> None:
    assert client.models.retrieve(MODEL).id == MODEL


def check_chat_whole_and_streamed() -> None:
    call = {"model": MODEL, "messages": HELLO, "n": 2, "seed": 1, "max_completion_tokens": 20, "extra_body": ENDLESS}
    call |= {"logprobs": True, "top_logprobs": 3, "presence_penalty": 0.5, "user": "someone"}
    whole = client.chat.completions.create(**call)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(whole.prompt_token_ids), 40)
    chunks = list(client.chat.completions.create(**call, stream=True, stream_options={"include_usage": True}))
    assert chunks[-1].usage.total_tokens == whole.usage.total_tokens
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [entry for part in parts for entry in part.logprobs.content] == choice.logprobs.content
        assert [token for part in parts for token in part.token_ids] == choice.token_ids
        assert parts[-1].finish_reason == choice.finish_reason == "length"


def check_completions() -> None:
    call = {"model": MODEL, "prompt": ["one", "two"], "seed": 2, "max_tokens": 30, "extra_body": ENDLESS}
    whole = client.completions.create(**call, logprobs=2).choices
    assert [len(choice.logprobs.token_logprobs) for choice in whole] == [30, 30]
    stop = next(letter for letter in whole[0].text[1:] if letter.isascii())
    stopped = client.completions.create(**call, stop=stop).choices[0]
    assert (stopped.text, stopped.finish_reason) == (whole[0].text.split(stop)[0], "stop")
    # The package's type for a streamed completion allows no null finish_reason, though OpenAI sends one.
    parts = [chunk.choices[0] for chunk in openai.OpenAI(base_url=sys.argv[1]).completions.create(**call, stream=True)]
    assert "".join(part.text for part in parts if part.index == 1) == whole[1].text


def check_tools_and_reasoning() -> None:
    scripted = client.with_options(base_url=sys.argv[2])
    tools = [{"type": "function", "function": {"name": "add", "strict": True, "parameters": {"type": "object"}}}]
    call = {"model": MODEL, "tools": tools}
    whole = scripted.chat.completions.create(messages=HELLO, **call).choices[0]
    with scripted.chat.completions.stream(messages=HELLO, **call) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in (whole, streamed):
        assert (choice.finish_reason, choice.message.reasoning, choice.message.content) == (
            "tool_calls",
            "hm",
            "I add.",
        )
        assert [json.loads(made.function.arguments) for made in choice.message.tool_calls] == [{"x": 1}, {"x": 2}]
    results = [{"role": "tool", "tool_call_id": made.id, "content": "1"} for made in streamed.message.tool_calls]
    answer = scripted.chat.completions.create(messages=[*HELLO, streamed.message, *results], **call).choices[0]
    assert (answer.finish_reason, answer.message.content, answer.message.tool_calls) == ("stop", "3", None)


def check_greedy_among_64() -> None:
    def call(number: int) -> dict:
        messages = [{"role": "user", "content": "ab" * number}]
        return {"model": MODEL, "messages": messages, "temperature": 0, "max_tokens": 40, "logprobs": True}

    async def together() -> list:
        async with openai.AsyncOpenAI(base_url=sys.argv[1]) as many:
            return await asyncio.gather(*(many.chat.completions.create(**call(number)) for number in range(64)))

    alone = client.chat.completions.create(**call(30))
    assert asyncio.run(together())[30].choices == alone.choices


def check_errors() -> None:
    for kind, code, fail in [
        (openai.AuthenticationError, "invalid_api_key", client.with_options(api_key="wrong").models.list),
        (openai.NotFoundError, "unknown_url", lambda: client.embeddings.create(model=MODEL, input="a")),
        (openai.BadRequestError, "invalid_value", lambda: client.completions.create(model=MODEL, prompt="a", n=0)),
        (
            openai.BadRequestError,
            "context_length_exceeded",
            lambda: client.completions.create(model="", prompt="a" * 9999),
        ),
        (
            openai.APIStatusError,
            "request_too_large",
            lambda: client.completions.create(model="", prompt="a" * 30_000_000),
        ),
    ]:
        try:
            fail()
        except kind as error:
            assert error.code == code, error
        else:
            raise AssertionError(code)


if __name__ == "__main__":
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check()
            print(name)
