"""Stop strings among special tokens, and stops under a grammar, on every route."""

import json

import httpx
import pytest

from tests.e2e.router.echo import ids
from tests.e2e.router.vocabularies import END, byte_level, model_files
from tests.support.choices import both_ways, chat, complete
from tests.unit.router.text import families


def last_event(router, path, stream, **body):
    response = httpx.post(f"{router.url}{path}", json={"stream": stream, **body}, timeout=60)
    assert response.status_code == 200, response.text
    if not stream:
        return response.json()
    events = [line[6:] for line in response.text.splitlines() if line.startswith("data: {")]
    return json.loads(events[-1])


def on_every_route(router, stream, **fields):
    """The text, and whether it is said to have stopped, if all routes agree on them."""
    (completed,), _ = complete(router, stream, "one", logprobs=1, **fields)
    (chatted,) = chat(router, stream, logprobs=True, **fields).choices
    response = last_event(router, "/v1/responses", stream, input="one", **fields)
    response = response.get("response", response)
    params = {name.replace("min_", "min_new_"): value for name, value in fields.items()}
    generated = last_event(router, "/generate", stream, text="one", sampling_params=params)
    (outcome,) = {
        (completed.text, completed.finish_reason == "stop"),
        (chatted.message.content, chatted.finish_reason == "stop"),
        (response["output"][0]["content"][0]["text"], response["status"] == "completed"),
        (generated["text"], generated["meta_info"]["finish_reason"]["type"] == "stop"),
    }
    return outcome


@both_ways
@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"stop": "<|turn|>"}, "one two"),
        ({"stop": "wo<|turn|> th"}, "one t"),
        ({"stop": "<|"}, "one two"),
        ({"stop": "two three"}, "one "),
        ({"stop": "two<|turn|>!"}, "one two three four"),
        ({"stop": "two<|turn|> three", "min_tokens": 3}, "one "),
        ({"stop": "<|turn|>", "min_tokens": 3}, "one two three four"),
        ({"stop": "<|turn|> f", "skip_special_tokens": False}, "one two<|turn|> three four"),
    ],
    ids=str,
)
def test_a_stop_string_sees_the_special_tokens_that_the_text_skips(
    router, decode, prefill, stream, fields, text
):
    decode.script = prefill.script = [*ids("one two<|turn|> three four"), END]
    assert on_every_route(router, stream, **fields) == (text, True)


@both_ways
def test_a_stop_under_a_grammar_says_whether_the_answer_is_whole(router, decode, prefill, stream):
    decode.script = prefill.script = [*ids("one two three"), END]
    regex = "one( two three)?"
    assert on_every_route(router, stream, regex=regex, stop=" tw") == ("one", True)
    assert on_every_route(router, stream, regex=regex, stop="hree") == ("one two t", False)


@both_ways
def test_a_stop_among_thinking_and_calls(rig, stream):
    tokenizer = families.marked()
    worker = rig.worker(files=families.files(families.QWEN3, tokenizer))
    router = rig.router(worker, prefill_wait=0)
    call = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    worker.script = tokenizer.encode(f"<think>one</think>\n\n{call}<|turn|>{call}").ids[1:]
    tools = [{"type": "function", "function": {"name": "f"}}]
    (choice,) = chat(router, stream, tools=tools, stop="<|turn|>").choices
    assert (choice.message.reasoning_content, len(choice.message.tool_calls)) == ("one", 1)

    worker.script = tokenizer.encode("<think>one two.</think>\n\nsix six").ids[1:]
    reasons = [
        chat(router, stream, regex="six( six)?", stop=stop).choices[0].finish_reason
        for stop in (" two", " six")
    ]
    assert reasons == ["length", "stop"]

    # The regex matches this spelling as an answer, but the client gets it as reasoning.
    worker.script = [*byte_level().encode("<think>one").ids[1:], END]
    (choice,) = chat(router, stream, regex=".{5,20}").choices
    assert (choice.message.reasoning_content, choice.finish_reason) == ("one", "length")


def test_what_a_grammar_takes_for_text_is_not_skipped(rig):
    tokenizer = byte_level()
    tokenizer.add_tokens(["<pad>"])
    files = model_files(tokenizer)
    settings = json.loads(files["tokenizer_config.json"]) | {"pad_token": "<pad>"}
    worker = rig.worker(files=files | {"tokenizer_config.json": json.dumps(settings).encode()})
    router = rig.router(worker, prefill_wait=0)
    worker.script = [*tokenizer.encode("one<pad>").ids[1:], END]
    assert complete(router, False, "one", regex="one<pad>")[0][0].text == "one<pad>"
