"""A model's chat template. What it can do with tools is found out by trying it."""

import inspect
import re
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from router.text.chat import BadField, Chat, Tool
from router.text.dialects import DIALECTS, Dialect

Message = dict[str, Any]

_RESERVED_NAMES = {
    *("self", "messages", "conversations", "custom_tools"),
    *("raise_exception", "strftime_now", "range", "dict", "namespace", "cycler", "joiner"),
}
_QUESTION = {"role": "user", "content": "Hello"}
_SAMPLE_TOOL = Tool(
    "sample_tool",
    "A sample.",
    {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
)
_REMEDY = "start the router with a --chat-template that has them"


class ChatTemplate:
    def __init__(self, tokenizer: Any, source: str | None, tool_parser: str) -> None:
        """`tokenizer` is Transformers', which runs templates in Jinja's sandbox."""
        self._tokenizer = tokenizer
        if source is not None:
            tokenizer.chat_template = source
        own = tokenizer.chat_template or ""
        self._has_tool_variant = isinstance(own, dict) and "tool_use" in own
        self.source: str = "\n".join(own.values()) if isinstance(own, dict) else own
        self._words = set(re.findall(r"\w+", self.source))
        self._reserved = {
            *_RESERVED_NAMES,
            *inspect.signature(tokenizer.apply_chat_template).parameters,
            *tokenizer.SPECIAL_TOKENS_ATTRIBUTES,
        }
        self._needs_tools = not self._try([_QUESTION], offer_tool=False)
        self._shows_tools = _SAMPLE_TOOL.name in self._try([_QUESTION])
        sample = self._try(_sample_calls(1, {"key": "sample_value"}))
        self._wants_json_text = "sample_value" not in sample or "'sample_value'" in sample
        arguments = '{"key": "sample_value"}' if self._wants_json_text else {"key": "sample_value"}
        sample = self._try(_sample_calls(1, arguments))
        self._shows_calls = "sample_value" in sample
        self._shows_results = "sample_result" in sample
        self._one_call_a_turn = self._try(_sample_calls(2, arguments)).count("sample_value") < 2
        self.dialect = _choose_dialect(tool_parser, sample if self._shows_tools else "")

    def reads(self, variable: str) -> bool:
        return variable in self._words

    def check(self) -> None:
        """Raise ValueError unless the simplest conversation can be rendered."""
        self.render(Chat([_QUESTION]), (), {})

    def render(self, chat: Chat, tools: Sequence[Tool], variables: Mapping[str, Any]) -> str:
        if not self.source:
            raise BadField("messages", "this model has no chat template: use /v1/completions")
        if tools and not self._shows_tools:
            raise BadField("tools", f"this model's chat template leaves tools out: {_REMEDY}")
        if reserved := sorted(self._reserved.intersection(variables)):
            message = f"chat_template_kwargs cannot set {reserved[0]}, which is not an option"
            raise BadField("chat_template_kwargs", message)
        messages = [self._adapt(message, index) for index, message in enumerate(chat.messages)]
        has_calls = any("tool_calls" in message for message in messages)
        if has_calls and self._one_call_a_turn:
            messages = _one_call_a_turn(messages)
        # Only a list, even an empty one, selects the variant that shows earlier calls.
        as_list = self._needs_tools or (has_calls and self._has_tool_variant)
        no_tools: list[Any] | None = [] if as_list else None
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=[_describe(tool) for tool in tools] or no_tools,
                tokenize=False,
                add_generation_prompt=chat.add_generation_prompt
                and not chat.continue_final_message,
                continue_final_message=chat.continue_final_message,
                **{name: value for name, value in variables.items() if self.reads(name)},
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            message = f"the model's chat template refused the messages: {str(error)[:500]}"
            raise BadField("messages", message) from None

    def _try(self, messages: list[Message], offer_tool: bool = True) -> str:
        try:
            tools = [_describe(_SAMPLE_TOOL)] if offer_tool else None
            return self._tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
        except Exception:
            return ""

    def _adapt(self, original: Mapping[str, Any], index: int) -> Message:
        # Templates ask whether a key is there, and not whether it has a value.
        message = {key: value for key, value in original.items() if value or key == "content"}
        path = f"messages[{index}]"
        if message["role"] == "tool" and not self._shows_results:
            problem = f"this model's chat template leaves tools' results out: {_REMEDY}"
            raise BadField(f"{path}.role", problem)
        if "tool_call_id" in message:
            message["tool_call_id"] = self._id(message["tool_call_id"])
        if "tool_calls" in message:
            if not self._shows_calls:
                problem = f"this model's chat template leaves tool calls out: {_REMEDY}"
                raise BadField(f"{path}.tool_calls", problem)
            message["tool_calls"] = [
                self._adapt_call(call, f"{path}.tool_calls[{at}]")
                for at, call in enumerate(message["tool_calls"])
            ]
        return message

    def _adapt_call(self, call: Mapping[str, Any], path: str) -> Message:
        text = call["function"].get("arguments") or "{}"
        try:
            arguments = msgspec.json.decode(text, type=dict)
        except (msgspec.DecodeError, RecursionError) as error:
            problem = f"the arguments of a tool call must be the JSON of an object: {error}"
            raise BadField(f"{path}.function.arguments", problem) from None
        name = call["function"]["name"]
        function = {"name": name, "arguments": text if self._wants_json_text else arguments}
        return {"id": self._id(call.get("id") or ""), "type": "function", "function": function}

    def _id(self, call_id: str) -> str:
        return self.dialect.template_id(call_id) if self.dialect else call_id


def _describe(tool: Tool) -> Message:
    """Some templates fail on a tool without all three."""
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def _sample_calls(count: int, arguments: object) -> list[Message]:
    ids = [f"sample{index:03}" for index in range(count)]
    function = {"name": _SAMPLE_TOOL.name, "arguments": arguments}
    calls = [{"id": call_id, "type": "function", "function": function} for call_id in ids]
    results = [{"role": "tool", "content": "sample_result", "tool_call_id": id} for id in ids]
    return [_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *results]


def _choose_dialect(name: str, sample: str) -> Dialect | None:
    families = DIALECTS.values() if name == "auto" else [DIALECTS.get(name, ())]
    shown = (dialect for family in families for dialect in family if dialect.sign.search(sample))
    return next(shown, DIALECTS[name][0] if name in DIALECTS else None)


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Parallel calls as turns of their own, each followed by its result."""
    waiting: dict[str, deque[list[Message]]] = {}
    groups: list[list[Message]] = []
    for message in messages:
        if "tool_calls" in message:
            waiting = {}
            for index, call in enumerate(message["tool_calls"]):
                rest = {"role": "assistant", "content": ""} if index else message
                groups.append([{**rest, "tool_calls": [call]}])
                waiting.setdefault(call["id"], deque()).append(groups[-1])
        elif message["role"] == "tool" and waiting.get(message.get("tool_call_id", "")):
            waiting[message["tool_call_id"]].popleft().append(message)
        else:
            groups.append([message])
    return [message for group in groups for message in group]
