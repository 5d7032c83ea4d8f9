"""Rearranges a chat for a template that would drop part of it, or refuse its order of roles.

Whether a template shows all of a chat is found by rendering the chat's *skeleton*: the same
messages with a numbered tag in place of each text.
"""

import itertools
import re
from collections import deque
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from router.text.chat import Message

_TAG = re.compile(r"text\d+x\d+x")
_JOINT = "\n\n"


class Arrangement(NamedTuple):
    system: Literal["as given", "joined", "in user"] = "as given"
    beside_calls: Literal["as given", "before calls", "own turn"] = "as given"
    """Where a message's text goes if it has calls. "before calls" inserts it after rendering."""
    joins_users: bool = False

    def apply(self, messages: list[Message]) -> list[Message]:
        if self.system != "as given":
            messages = _one_system_message(messages, self.system == "in user")
        if self.beside_calls == "own turn":
            messages = _text_apart_from_calls(messages)
        return _users_joined(messages) if self.joins_users else messages


def arrangements(messages: list[Message]) -> list[Arrangement]:
    """The arrangements that would change these messages, with the smallest change first."""
    roles = [message["role"] for message in messages]
    systems = ["as given", "joined"] if "system" in roles[1:] else ["as given"]
    systems += ["in user"] if "system" in roles else []
    besides = ["as given"]
    if any(message["content"] and "tool_calls" in message for message in messages):
        besides += ["before calls", "own turn"]
    neighbours = itertools.pairwise(role for role in roles if role != "system")
    joins = [False, True] if ("user", "user") in neighbours else [False]
    ranked: list[Any] = [list(enumerate(options)) for options in (systems, besides, joins)]
    ordered = sorted(itertools.product(*ranked), key=lambda choice: sum(n for n, _ in choice))
    return [Arrangement(*(option for _, option in choice)) for choice in ordered]


class Skeleton:
    def __init__(
        self, messages: list[Message], function: Message, switches: Sequence[str], continues: bool
    ) -> None:
        """Each call is one of `function`. System messages keep the `switches` that they have."""
        self.messages: list[Message] = []
        self._tags: list[str] = []
        ids: dict[str, str] = {}

        def short(call_id: str) -> str:
            return ids.setdefault(call_id, f"{len(ids):09}")

        for index, message in enumerate(messages):
            bare: Message = {"role": message["role"], "content": ""}
            is_continued = continues and index == len(messages) - 1
            if is_continued or (message["content"] and not message["content"].isspace()):
                bare["content"] = self._tag(index, 0)
            if message["role"] == "system":
                kept = [switch for switch in switches if switch in message["content"]]
                bare["content"] = " ".join([*kept, bare["content"]])
            for key in ("name", "reasoning_content"):
                if key in message:
                    bare[key] = "sample"
            if "tool_call_id" in message:
                bare["tool_call_id"] = short(message["tool_call_id"])
            for number, call in enumerate(message.get("tool_calls", ()), 1):
                tag, as_text = self._tag(index, number), isinstance(function["arguments"], str)
                arguments = f'{{"key": "{tag}"}}' if as_text else {"key": tag}
                bare_call = {
                    "id": short(call["id"]),
                    "function": function | {"arguments": arguments},
                }
                bare.setdefault("tool_calls", []).append(call | bare_call)
            self.messages.append(bare)
        self._continues = continues

    def lost(self, prompt: str) -> str | None:
        """The first field of the request that a rendering of these messages leaves out."""
        shown = set(_TAG.findall(prompt))
        lost = [tag for tag in self._tags if tag not in shown]
        if self._continues and not prompt.endswith(self.messages[-1]["content"]):
            lost.append(self.messages[-1]["content"])
        if not lost:
            return None
        index, call = map(int, re.findall(r"\d+", lost[0])[-2:])
        return f"messages[{index}].{'tool_calls' if call else 'content'}"

    def _tag(self, index: int, call: int) -> str:
        self._tags.append(f"text{index}x{call}x")
        return self._tags[-1]


def one_call_a_turn(messages: list[Message]) -> list[Message]:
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


def take_texts_beside_calls(
    messages: list[Message], placeholder: str
) -> tuple[list[Message], list[str]]:
    """Remove the text of each message with calls, and append `placeholder` to the name of its first
    call, so that the place can be found in the prompt."""
    signed, texts = [], []
    for message in messages:
        if message["content"] and "tool_calls" in message:
            texts.append(message["content"])
            first, *others = message["tool_calls"]
            function = first["function"] | {"name": first["function"]["name"] + placeholder}
            calls = [first | {"function": function}, *others]
            message = message | {"content": "", "tool_calls": calls}
        signed.append(message)
    return signed, texts


def put_texts_before_calls(prompt: str, texts: list[str], placeholder: str, opening: str) -> str:
    """Put each text where the model wrote it: before the marker that opens its calls."""
    *heads, tail = prompt.split(placeholder)
    parts: list[str] = []
    for head, text in zip(heads, texts, strict=True):
        at = head.rindex(opening)
        parts += head[:at], text, head[at:]
    return "".join([*parts, tail])


def _one_system_message(messages: list[Message], in_user: bool) -> list[Message]:
    systems = [message for message in messages if message["role"] == "system"]
    others = [message for message in messages if message["role"] != "system"]
    if not in_user:
        return [_joined(systems), *others]
    if others and others[0]["role"] == "user":
        return [_joined([*systems, others[0]]), *others[1:]]
    return [_joined(systems) | {"role": "user"}, *others]


def _text_apart_from_calls(messages: list[Message]) -> list[Message]:
    arranged = []
    for message in messages:
        if message["content"] and "tool_calls" in message:
            arranged.append({key: value for key, value in message.items() if key != "tool_calls"})
            message = {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}
        arranged.append(message)
    return arranged


def _users_joined(messages: list[Message]) -> list[Message]:
    arranged: list[Message] = []
    for role, group in itertools.groupby(messages, lambda message: message["role"]):
        run = list(group)
        arranged += [_joined(run)] if role == "user" else run
    return arranged


def _joined(messages: list[Message]) -> Message:
    content = _JOINT.join(filter(None, (message["content"] for message in messages)))
    return messages[-1] | {"content": content}
