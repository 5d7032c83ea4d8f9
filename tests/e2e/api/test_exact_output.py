"""What a model wants to write under a grammar or a stop string, and what the client then gets."""

import functools
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer

from tests.support.choices import both_ways, chat, complete
from tests.support.client import MODEL_NAME
from tests.support.models import END_TOKEN, tiny_model
from tests.unit.router.text.schemas import Generator, is_valid, written


@functools.cache
def tokenizer():
    return Tokenizer.from_file(str(tiny_model() / "tokenizer.json"))


def ids(text):
    return tokenizer().encode(text, add_special_tokens=False).ids


def wanting(text):
    """The fields that make the model write this text and end, as far as it is allowed to."""
    processor = {"name": "prefer", "arguments": {"tokens": [*ids(text), END_TOKEN]}}
    return {"logits_processors": [processor], "max_tokens": 300}


def answer(api, stream, wanted, **fields):
    (choice,) = chat(api, stream, **wanting(wanted), **fields).choices
    return choice.message.content, choice.finish_reason


@both_ways
@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"type": "object"}, r'{"city": "Z\u00fcrich", "\ud83d\ude42": "a\/b"}'),
        ({"properties": {"ü": {"enum": ["é"]}}}, r'{"\u00fc": "\u00E9"}'),
        ({"const": 1234567890123456789}, "1234567890123456789"),
        ({"required": ["a", "b"]}, '{\r\n    "b": 1e-05,\r\n    "a": [ ]\r\n}\n'),
    ],
)
def test_valid_json_comes_out_unchanged(api, stream, schema, text):
    assert answer(api, stream, text, guided_json=schema) == (text, "stop")


def test_generated_instances_come_out_unchanged_and_sampled_answers_are_valid(api):
    rng, finished = random.Random(0), 0
    for seed in range(16):
        schema, instance = Generator(rng).document()
        if len(ids(text := written(instance, rng))) < 100:
            assert answer(api, False, text, guided_json=schema) == (text, "stop"), schema
        closers = {token: 4 for closer in '"]}' for token in ids(closer)}
        fields = {"n": 4, "seed": seed, "temperature": 1, "max_tokens": 60, "logit_bias": closers}
        for choice in chat(api, False, guided_json=schema, **fields).choices:
            if choice.finish_reason == "stop":
                assert is_valid(schema, choice.message.content), schema
                finished += 1
    assert finished > 16


def test_a_strict_response_format_keeps_the_order_of_required_properties(api):
    properties = {"why": {"const": 1}, "verdict": {"const": 2}}
    schema = {"properties": properties, "required": [*properties], "additionalProperties": False}
    wanted = wanting('{"verdict": 2, "why": 1}')
    for strict, order in (False, ["verdict", "why"]), (True, ["why", "verdict"]):
        named = {"name": "answer", "schema": schema, "strict": strict}
        format = {"type": "json_schema", "json_schema": named}
        (choice,) = chat(api, False, response_format=format, **wanted).choices
        response = api.client.openai.responses.create(
            model=MODEL_NAME,
            input="Well?",
            text={"format": {"type": "json_schema", **named}},
            extra_body={"logits_processors": wanted["logits_processors"]},
        )
        assert [*json.loads(choice.message.content)] == [*json.loads(response.output_text)] == order


@both_ways
def test_a_special_tokens_text_is_spelled_out_where_a_grammar_demands_it(api, stream):
    text = "<|im_end|>"
    content, reason = answer(api, stream, f'"{text}"', guided_json={"const": text})
    assert (json.loads(content), reason) == (text, "stop")
    for fields in {"guided_choice": [text]}, {"regex": r"<\|im_end\|>"}:
        assert answer(api, stream, text, **fields) == (text, "stop")


@both_ways
def test_no_optional_argument_is_lost_to_the_order(api, stream):
    place = {"properties": {"x": {}, "y": {}}, "additionalProperties": False}
    parameters = {"properties": {"city": {}, "unit": {}, "at": place}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    arguments = '{"at": {"y": 2, "x": 1}, "unit": "C", "city": "Oslo"}'
    wanted = wanting(f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>')
    for stop in None, "</tool_call>":
        fields = {"tools": tools, "tool_choice": "required", "stop": stop}
        (choice,) = chat(api, stream, **fields, **wanted).choices
        assert choice.message.tool_calls[0].function.arguments == arguments
        assert choice.finish_reason == "tool_calls"
    (cut,) = chat(api, stream, **fields | {"stop": "unit"}, **wanted).choices
    assert cut.finish_reason == "length"


@both_ways
def test_a_stop_that_cuts_an_answer_short_is_not_reported_as_its_end(api, stream):
    text, schema = '{"a": 1, "b": 2}\n', {"guided_json": {"type": "object"}}
    assert answer(api, stream, text, stop=",", **schema) == ('{"a": 1', "length")
    assert answer(api, stream, text, stop_token_ids=ids(","), **schema) == ('{"a": 1', "length")
    assert answer(api, stream, text, stop="\n", **schema) == (text.strip(), "stop")
    assert answer(api, stream, "12;345;", stop=";", regex="([0-9]+;?)+") == ("12", "stop")
    assert answer(api, stream, "12;345;", stop=";", regex="([0-9]+;)+") == ("12", "length")


@both_ways
def test_a_stop_string_may_spell_a_special_token(api, stream):
    text = "Yes.<|im_start|>user again"
    assert answer(api, stream, text, stop=["<|im_start|>"]) == ("Yes.", "stop")


@both_ways
def test_a_stop_string_counts_if_it_ends_after_min_tokens(api, stream):
    assert len(ids("1;2;3;4")) == 7
    assert answer(api, stream, "1;2;3;4", stop=";3", min_tokens=4) == ("1;2", "stop")
    assert answer(api, stream, "1;2;3;4", stop=";3", min_tokens=5) == ("1;2;3;4", "stop")


def test_no_request_wears_out_a_grammar_for_the_next(api):
    fields = {"regex": r"(.{10,200}\.){1,3}", "max_tokens": 100, "temperature": 1}
    fields["logit_bias"] = {ids(".")[0]: 4, END_TOKEN: -100}

    def lengths(seed):
        return [len(choice.ids) for choice in complete(api, False, "one", seed=seed, **fields)[0]]

    with ThreadPoolExecutor(32) as threads:
        assert list(threads.map(lengths, range(64))) == [[100]] * 64
