"""Grammars and tool calls on real workers. The model is random, so only the grammar has a say."""

import json
import re

import openai
import pydantic
import pytest

from tests.support.choices import both_ways, chat, complete
from tests.support.client import MODEL_NAME
from tests.support.models import END_TOKEN


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def digits(count):
    digit = {"type": "integer", "minimum": 0, "maximum": 9}
    return {"type": "array", "items": digit, "minItems": count, "maxItems": count}


CITY = record(city={"enum": ["Oslo", "京都"]})
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "clock"}},
]
IS_CITY = r'\s*\{\s*"city"\s*:\s*"(Oslo|(京|\\u4[eE][aA][cC])(都|\\u90[fF][dD]))"\s*\}\s*'


@both_ways
@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": as_format(CITY)}, IS_CITY),
        ({"guided_json": CITY}, IS_CITY),
        ({"json_schema": json.dumps(CITY)}, IS_CITY),
        ({"structured_outputs": {"json": CITY}}, IS_CITY),
        ({"guided_regex": r"\d{3}-[a-c]{2}"}, r"\d{3}-[a-c]{2}"),
        ({"regex": "x[yz]"}, "x[yz]"),
        ({"structured_outputs": {"regex": "x[yz]"}}, "x[yz]"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"guided_grammar": 'start: "(" ("a" | "b") ")"'}, r"\([ab]\)"),
        ({"ebnf": 'root ::= "(" [ab] ")"'}, r"\([ab]\)"),
        ({"structured_outputs": {"grammar": 'root ::= "(" [ab] ")"'}}, r"\([ab]\)"),
    ],
)
def test_every_choice_obeys_from_its_first_token(api, stream, fields, pattern):
    fields = fields | {"n": 3, "temperature": 1, "seed": 1, "max_tokens": 200}
    answers = [(c.text, c.finish_reason) for c in complete(api, stream, "one", **fields)[0]]
    answers += [(c.message.content, c.finish_reason) for c in chat(api, stream, **fields).choices]
    assert len(answers) == 6
    for text, reason in answers:
        assert re.fullmatch(pattern, text) and reason == "stop", text


def test_the_client_parses_an_answer_into_its_own_type(api):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    answer = api.client.openai.chat.completions.parse(
        model=MODEL_NAME, messages=[{"role": "user", "content": "Well?"}], response_format=Verdict
    )
    assert isinstance(answer.choices[0].message.parsed, Verdict)


@both_ways
def test_json_mode_with_one_token(api, stream):
    (choice,) = chat(api, stream, response_format={"type": "json_object"}, max_tokens=1).choices
    assert choice.message.content.strip() in ("{", "") and choice.finish_reason == "length"
    api.client.assert_right(api.reference.cases([9], 4))


def test_ignore_eos_ends_only_where_the_grammar_leaves_nothing_else(api):
    fields = {"ignore_eos": True, "max_tokens": 12, "logit_bias": {END_TOKEN: 100}}
    (open_ended,), _ = complete(api, False, "one", regex="[0-9]+", **fields)
    assert (len(open_ended.text), open_ended.finish_reason) == (12, "length")
    (closed,), _ = complete(api, False, "one", regex="[0-9]{1,3}", **fields)
    assert (len(closed.text), closed.finish_reason) == (3, "stop")


def test_ignore_eos_under_a_grammar_keeps_the_clients_stop_tokens(api):
    own = END_TOKEN + 1
    fields = {"ignore_eos": True, "max_tokens": 12, "stop_token_ids": [own]}
    biases = {END_TOKEN: 100, own: 90}
    (wanted,), _ = complete(api, False, "one", regex="[0-9]+", logit_bias=biases, **fields)
    assert (len(wanted.text), wanted.finish_reason) == (1, "stop")
    biases[own] = -100
    (forced,), _ = complete(api, False, "one", regex="[0-9]{1,3}", logit_bias=biases, **fields)
    assert (len(forced.text), forced.finish_reason) == (3, "stop")


@both_ways
def test_a_named_tool_is_called_and_its_result_taken(api, stream):
    named = {"type": "function", "function": {"name": "weather"}}
    (choice,) = chat(api, stream, tools=TOOLS, tool_choice=named).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.name == "weather" and re.fullmatch(IS_CITY, call.function.arguments)
    messages = [
        {"role": "user", "content": "Hello"},
        choice.message.model_dump(),
        {"role": "tool", "tool_call_id": call.id, "content": "Rain"},
    ]
    # The call's random id is in the prompt, so any token may come first.
    reply = chat(api, stream, messages, tools=TOOLS, max_tokens=2, ignore_eos=True)
    assert reply.usage.completion_tokens == 2


@both_ways
def test_a_required_call_is_one_of_the_tools(api, stream):
    fields = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 100}
    choices = chat(api, stream, tools=TOOLS, n=8, seed=1, **fields).choices
    calls = [call.function for choice in choices for call in choice.message.tool_calls]
    assert len(calls) == 8 and {call.name for call in calls} == {"weather", "clock"}
    for call in calls:
        assert re.fullmatch(IS_CITY if call.name == "weather" else r"\{\s*\}", call.arguments)


@both_ways
def test_a_tool_call_cut_off_by_the_limit(api, stream):
    tool = {"name": "dial", "parameters": record(number=digits(100))}
    tools = [{"type": "function", "function": tool}]
    (choice,) = chat(api, stream, tools=tools, tool_choice="required", max_tokens=80).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("length", "dial")
    assert re.match(r'\{\s*"number"', call.function.arguments)


@both_ways
def test_a_bad_schema_is_refused_before_the_stream_begins(api, stream):
    with pytest.raises(openai.BadRequestError) as raised:
        chat(api, stream, response_format=as_format({"$ref": "#/nowhere"}))
    assert raised.value.param == "response_format.json_schema.schema"


def test_a_document_is_finished_after_its_decode_worker_is_killed(api):
    moved = api.routers[0].metric("baton_router_failovers_total")
    format = as_format(record(numbers=digits(100)) | {"x-guidance": {"whitespace_flexible": False}})
    api.hold(api.decodes, "hold_step", 60)
    stream = api.client.stream("one", None, ignore_eos=False, response_format=format).read(20)
    api.restart_once_held(api.decodes[0])
    output = stream.finish()
    assert api.routers[0].metric("baton_router_failovers_total") > moved
    (numbers,) = json.loads(output.text).values()
    assert len(numbers) == 100 and set(numbers) <= set(range(10))
    assert output.finish_reason == "stop"
