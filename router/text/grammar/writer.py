"""Writes the grammar that holds an output to a constraint, or to valid tool calls.

What the client wrote stays in parts of its own, which the frame around them only refers to.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from llguidance import regex_to_lark

from common.wire.vocabulary import AddedToken
from router.errors import BadField
from router.text.chat import AFTER_THINKING, END_THINK, THINK, Constraint, Thinking, Tool
from router.text.grammar.compiler import Grammar, GrammarPart
from router.text.tool_parsers.formats import ToolFormat

MAX_GRAMMAR_CHARACTERS = 1 << 20

_ANY = "(?s:.*)"
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class AllowedCalls:
    tool_format: ToolFormat
    tools: Sequence[Tool]
    required: bool
    parallel: bool


class GrammarWriter:
    def __init__(self, added: Iterable[AddedToken] = ()) -> None:
        self._tokens = {token.content: token.id for token in added}

    def write(
        self,
        constraint: Constraint | None,
        calls: AllowedCalls | None = None,
        thinking: Thinking = "no",
    ) -> Grammar:
        """A grammar for any thinking, then calls or an answer. Needs `constraint` or `calls`."""
        parts = [_answer(constraint, calls)] if constraint else []
        if calls:
            arguments = {tool.name: f"@part{i}" for i, tool in enumerate(calls.tools, len(parts))}
            parts += [_arguments(tool) for tool in calls.tools]
            rules = self._reply(calls, bool(constraint))
            rules.append(f"calls: {calls.tool_format.rule(arguments, calls.parallel, self._spell)}")
        else:
            rules = ["reply: @part0"]
        if sum(len(part.source) for part in parts) > MAX_GRAMMAR_CHARACTERS:
            field = max(parts, key=lambda part: len(part.source)).field
            message = f"{field} makes a grammar of more than {MAX_GRAMMAR_CHARACTERS} characters"
            raise BadField(field, message)
        if not calls and thinking == "no":
            return Grammar(None, tuple(parts))
        return Grammar("\n".join([*self._start(thinking), *rules]), tuple(parts))

    def _start(self, thinking: Thinking) -> list[str]:
        if thinking == "no":
            return ["start: reply"]
        opening, thought = self._spell(THINK), f"thought {json.dumps(AFTER_THINKING)}"
        if thinking == "may":
            start = f"({opening} {thought})?"
        else:
            start = f"{opening}? {thought}" if THINK in self._tokens else thought
        return [f"start: {start} reply", *self._through("thought", END_THINK)]

    def _reply(self, calls: AllowedCalls, constrained: bool) -> list[str]:
        marker = calls.tool_format.markers[0]
        opening = self._spell(marker) + ("" if calls.tool_format.needs_marker else "?")
        if calls.required:
            return [f"reply: {opening} calls"]
        if constrained:
            return [f"reply: @part0 | {opening} calls"]
        if calls.tool_format.needs_marker:
            text = f"TEXT: {_without(marker)}"
            return ["reply: TEXT | lead calls", text, *self._through("lead", marker)]
        text = rf"TEXT: /{_ANY}/ & ~/[ \t\r\n]*(\{{|{_pattern(marker)}){_ANY}/"
        return [f"reply: TEXT | {opening} calls", text]

    def _through(self, name: str, marker: str) -> list[str]:
        """A rule for free text up to and including the marker's first appearance."""
        if marker not in self._tokens:
            return [f"{name}[lazy]: /{_ANY}{_pattern(marker)}/"]
        # The marker may not be spelled in ordinary tokens, which the parser would take for it.
        text = name.upper()
        return [f"{name}: {text}? {self._spell(marker)}", f"{text}: {_without(marker)}"]

    def _spell(self, marker: str) -> str:
        return f"<[{self._tokens[marker]}]>" if marker in self._tokens else json.dumps(marker)


def _without(marker: str) -> str:
    return f"/{_ANY}/ & ~/{_ANY}{_pattern(marker)}{_ANY}/"


def _pattern(text: str) -> str:
    return "".join(c if c.isalnum() else f"\\x{ord(c):02x}" for c in text)


def _answer(constraint: Constraint, calls: AllowedCalls | None) -> GrammarPart:
    value, field = constraint.value, constraint.field
    if constraint.kind == "json_schema":
        also = _no_call(calls) if calls and not calls.tool_format.needs_marker else True
        source, ordered = _source(value, field), constraint.strict
        return GrammarPart(field, "json", source, json.dumps(also), padded=True, ordered=ordered)
    if constraint.kind == "choice":
        if not (isinstance(value, list) and value and all(isinstance(c, str) for c in value)):
            raise BadField(field, f"{field} must be a list of one or more strings")
        # As one terminal, since the parser takes only so many alternatives.
        return GrammarPart(
            field, "lark", f"start: CHOICE\nCHOICE: {' | '.join(map(json.dumps, value))}"
        )
    if not (isinstance(value, str) and value):
        raise BadField(field, f"{field} must be a string that is not empty")
    if constraint.kind == "regex":
        return GrammarPart(field, "lark", f"start: /{regex_to_lark(value, 'dw')}/")
    return GrammarPart(field, "grammar", value)


def _no_call(calls: AllowedCalls) -> dict[str, Any]:
    """Forbids an answer that looks like a call, since its arguments would go unchecked."""
    names = "|".join(_pattern(tool.name) for tool in calls.tools)
    other_name = {"name": {"pattern": f"^(?!(?:{names})$)"}}
    no_arguments = {"arguments": False, "parameters": False}
    return {"anyOf": [{"properties": other_name}, {"properties": no_arguments}]}


def _arguments(tool: Tool) -> GrammarPart:
    field = f"{tool.field}.parameters"
    source = _source(tool.parameters or _NO_ARGUMENTS, field)
    return GrammarPart(field, "json", source, '{"type": "object"}', lenient=not tool.strict)


def _source(schema: Any, field: str) -> str:
    """JSON that came as a text stays as it is, with all the digits of its numbers."""
    try:
        parsed = msgspec.json.decode(schema) if isinstance(schema, str) else schema
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadField(field, f"{field} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise BadField(field, f"{field} must be a JSON schema, given as an object")
    return schema if isinstance(schema, str) else msgspec.json.encode(schema).decode()
