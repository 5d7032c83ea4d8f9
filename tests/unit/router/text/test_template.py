"""Prompts with tools, results and options, and what a model's template is found to support."""

import json
import re
import typing

import pytest

from router.errors import BadField
from router.settings import ToolParser
from router.text.chat import Chat, Tool
from router.text.model import TextModel
from router.text.tool_parsers.formats import TOOL_PARSERS, Hermes, Llama3, Mistral, NewerMistral
from tests.e2e.router.vocabularies import TEMPLATE, byte_level, model_files
from tests.unit.router.text import families
from tests.unit.router.text.outputs import HELLO, Model, model

TOOLS = [Tool("f", "Does {{ 7 * 7 }}.", {"type": "object", "properties": {"z": {}, "a": {}}})]


def call(call_id, arguments='{"a": "é"}'):
    return {"id": call_id, "type": "function", "function": {"name": "f", "arguments": arguments}}


def history(*calls):
    results = [{"role": "tool", "content": f"<{c['id']}>", "tool_call_id": c["id"]} for c in calls]
    return [*HELLO, {"role": "assistant", "content": "", "tool_calls": calls}, *reversed(results)]


def refusal(subject, chat):
    with pytest.raises(BadField) as caught:
        subject.plan(chat)
    return caught.value.param, str(caught.value)


@pytest.mark.parametrize(
    ("template", "tool_format", "thinking"),
    [
        ("HERMES", Hermes, "no"),
        ("QWEN3", Hermes, "may"),
        ("R1", Hermes, "begun"),
        ("LLAMA3", Llama3, "no"),
        ("MISTRAL", Mistral, "no"),
        ("NEWER_MISTRAL", NewerMistral, "no"),
    ],
)
def test_the_parsers_are_picked_from_the_template(template, tool_format, thinking):
    layout = model(getattr(families, template)).plan(Chat(HELLO, TOOLS)).layout
    assert (type(layout.tool_format), layout.thinking) == (tool_format, thinking)


def test_the_flag_offers_every_tool_parser():
    assert set(typing.get_args(ToolParser)) == {"auto", "none", *TOOL_PARSERS}


def test_an_operator_overrides_template_and_parsers():
    chat = Chat(HELLO, TOOLS)
    subject = Model(TEMPLATE, chat_template=families.XML, tool_parser="llama3")
    assert type(subject.plan(chat).layout.tool_format) is Llama3
    subject = Model(families.NEWER_MISTRAL, tool_parser="mistral", reasoning_parser="deepseek-r1")
    layout = subject.plan(chat).layout
    assert (type(layout.tool_format), layout.thinking) == (NewerMistral, "begun")
    subject = Model(families.R1, tool_parser="none", reasoning_parser="none")
    assert subject.plan(Chat(HELLO)).parser() is None
    assert refusal(subject, chat)[0] == "tools"
    with pytest.raises(BadField, match="chat template"):
        Model(TEMPLATE, chat_template="{% if %}")


def test_tools_and_calls_reach_the_template_as_data():
    messages = history(call("one"), call("two", ""))
    messages[1]["reasoning_content"] = "Hm"
    prompt = model(families.HERMES).plan(Chat(messages, TOOLS)).prompt
    function = {"name": "f", "description": "Does {{ 7 * 7 }}.", "parameters": TOOLS[0].parameters}
    assert prompt == (
        f"tools: {json.dumps([{'type': 'function', 'function': function}])}<|turn|>"
        "user: Hello<|turn|>assistant: (Hm)"
        '<tool_call>\n{"name": "f", "arguments": {"a": "é"}}\n</tool_call>'
        '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call><|turn|>'
        "tool two: <two><|turn|>tool one: <one><|turn|>assistant:"
    )


def test_a_template_that_wants_arguments_as_text_gets_them_so():
    prompt = model(families.TEXT_ARGUMENTS).plan(Chat(history(call("one")))).prompt
    assert 'call f with {"a": "é"}' in prompt


def test_parallel_calls_become_turns_for_a_template_that_takes_one_at_a_time():
    chat = Chat(history(call("one", '{"a": 1}'), call("two", '{"a": 2}')))
    assert model(families.LLAMA3).plan(chat).prompt.split("<|turn|>")[1:-1] == [
        'assistant: {"name": "f", "parameters": {"a": 1}}',
        "tool one: <one>",
        'assistant: {"name": "f", "parameters": {"a": 2}}',
        "tool two: <two>",
    ]


def test_any_id_is_made_fit_for_mistral_and_still_matches_its_result():
    prompt = model(families.MISTRAL).plan(Chat(history(call("call_1"), call("abcDEF123")))).prompt
    first, second = re.findall(r'"id": "([A-Za-z0-9]{9})"', prompt)
    assert second == "abcDEF123"
    assert f"tool {first}: <call_1>" in prompt


def test_a_template_for_tools_is_used_for_earlier_calls_too():
    variants = [("default", TEMPLATE), ("tool_use", families.HERMES)]
    subject = Model([{"name": name, "template": source} for name, source in variants])
    assert subject.plan(Chat(HELLO)).prompt.startswith("<s>user")
    assert subject.plan(Chat(HELLO, TOOLS)).prompt.startswith("tools:")
    assert "<tool_call>" in subject.plan(Chat(history(call("one")))).prompt


def test_a_template_that_always_lists_tools_also_serves_a_chat_without_any():
    subject = Model("{% for tool in tools %}{{ tool }}{% endfor %}{{ messages[0].content }}")
    assert subject.plan(Chat(HELLO)).prompt == "Hello"


def test_with_tool_choice_none_the_model_is_not_told_of_tools():
    plan = model(families.HERMES).plan(Chat(HELLO, TOOLS, "none"))
    assert (plan.prompt, plan.parser()) == ("user: Hello<|turn|>assistant:", None)


ONLY_USERS = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "chat", "field", "problem"),
    [
        (TEMPLATE, Chat(HELLO, TOOLS), "tools", "leaves tools out"),
        (TEMPLATE, Chat(history(call("a"))), "messages[1].tool_calls", "leaves tool calls out"),
        (ONLY_USERS, Chat(history(call("a"))[::2]), "messages[1].role", "results out"),
        (families.XML, Chat(HELLO, TOOLS), "tools", "--tool-parser"),
        *(
            (families.HERMES, *case)
            for case in [
                (Chat(HELLO, [Tool('a"b', field="tools[0]")]), "tools[0].name", "letters"),
                (Chat(HELLO, TOOLS * 2), "tools.name", "two tools"),
                (Chat(HELLO, TOOLS * 513), "tools", "at most 512"),
                (Chat(HELLO, [Tool("f", "", {"type": "array"})]), "tools.parameters", "object"),
                (Chat(HELLO, TOOLS, tool_name="g"), "tool_choice", "not among"),
                (Chat(HELLO, tool_choice="required"), "tool_choice", "no tools"),
                (
                    Chat(history(call("a", "[]"))),
                    "messages[1].tool_calls[0].function.arguments",
                    "object",
                ),
                (Chat(HELLO, reasoning_effort="medium"), "reasoning_effort", "use none"),
            ]
        ),
        (families.QWEN3, Chat(HELLO, reasoning_effort="high"), "reasoning_effort", "or medium"),
        (
            families.QWEN3,
            Chat(HELLO, reasoning_effort="none", template_kwargs={"enable_thinking": True}),
            "reasoning_effort",
            "contradicts",
        ),
        (
            families.QWEN3,
            Chat(HELLO, template_kwargs={"enable_thinking": "false"}),
            "chat_template_kwargs",
            "true or false",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and "{" not in value else "",
)
def test_what_cannot_be_served_is_refused_by_name(template, chat, field, problem):
    named, message = refusal(model(template), chat)
    assert named == field
    assert problem in message


OPTIONS = "{{ messages[0].content }} {{ tone }} {{ reasoning_effort }}"


@pytest.mark.parametrize(
    "name", ["messages", "tools", "chat_template", "tokenize", "bos_token", "self", "namespace"]
)
def test_template_kwargs_cannot_replace_what_the_router_gives(name):
    field, message = refusal(model(OPTIONS), Chat(HELLO, template_kwargs={name: "{{ 1 }}"}))
    assert (field, name in message) == ("chat_template_kwargs", True)


def test_template_kwargs_are_variables_and_their_text_stays_text():
    chat = Chat(HELLO, template_kwargs={"tone": "{{ 1 }}", "a b": 1}, reasoning_effort="high")
    assert model(OPTIONS).plan(chat).prompt == "Hello {{ 1 }} high"


@pytest.mark.parametrize("template", [families.QWEN3, families.R1], ids=["qwen3", "r1"])
@pytest.mark.parametrize(
    "switch", [{"template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}]
)
def test_thinking_can_be_turned_off(template, switch):
    plan = model(template).plan(Chat(HELLO, **switch))
    assert plan.prompt.endswith("assistant:<think>\n\n</think>\n\n")
    assert plan.parser() is None


@pytest.mark.parametrize(("said", "thinking"), [("<think>So", "begun"), ("Well,", "no")])
def test_a_continued_message_goes_on_where_it_stopped(said, thinking):
    chat = Chat([*HELLO, {"role": "assistant", "content": said}], continue_final_message=True)
    plan = model(families.QWEN3).plan(chat)
    assert (plan.prompt.endswith(said), plan.layout.thinking) == (True, thinking)


def test_only_the_parsers_special_tokens_are_shown_unless_all_are_asked_for():
    subject = model(families.MISTRAL)
    tokens = subject.tokenizer.encode("[TOOL_CALLS]<|turn|>", add_special_tokens=False).ids

    def shown(tools, **options):
        return "".join(map(subject.plan(Chat(HELLO, tools)).detokenizer(**options).push, tokens))

    assert (shown([]), shown(TOOLS)) == ("", "[TOOL_CALLS]")
    assert shown([], skip_special_tokens=False) == "[TOOL_CALLS]<|turn|>"


def test_a_models_own_penalty_and_filter_are_its_defaults():
    defaults = TextModel.load(model_files(byte_level(), repetition_penalty=1.1, min_p=0.2)).defaults
    assert (defaults.repetition_penalty, defaults.min_p) == (1.1, 0.2)
