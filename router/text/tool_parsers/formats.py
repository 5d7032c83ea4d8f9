"""The tool formats: how each is detected in a template, parsed, and written as a grammar.

For a new one, add a `ToolFormat` to `TOOL_PARSERS`, and its name to `router/settings.py`.
"""

import hashlib
import json
import re
import secrets
import string
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar

from router.text.tool_parsers.reader import CallReader, Step

TOOL_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
_NAME_CHARACTERS = re.compile(r"[\w.:/-]*", re.ASCII)
_SHORT_ID = "[A-Za-z0-9]{9}"

Spell = Callable[[str], str]
"""Gives a marker in Lark: as its token if it has one, or else as text."""


class ToolFormat(ABC):
    markers: ClassVar[tuple[str, ...]]
    """The tags of the format. The first one opens the calls."""
    sample_pattern: ClassVar[re.Pattern[str]]
    """Matches a sample call, as the chat template of a model with this format renders it."""
    needs_marker: ClassVar[bool] = True
    """If false, the opening marker is optional, and calls come only at an answer's start."""

    def new_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    def template_id(self, call_id: str) -> str:
        """A client's id for a call, in a form that the template accepts."""
        return call_id

    def read(self, reader: CallReader) -> Step[None]:
        """Read a whole answer."""
        while (yield from reader.scanner.until(self.markers[0], reader.content.add)):
            yield from reader.scanner.space()
            yield from self._read_calls(reader)
            reader.give_back()

    @abstractmethod
    def _read_calls(self, reader: CallReader) -> Step[None]:
        """Read what follows the opening marker."""

    @abstractmethod
    def rule(self, arguments: Mapping[str, str], parallel: bool, spell: Spell) -> str:
        """Lark for what follows the opening marker, given the rule of each tool's arguments."""


class Hermes(ToolFormat):
    """`<tool_call>{"name": "f", "arguments": {...}}</tool_call>`, as Qwen writes it too."""

    markers = ("<tool_call>", "</tool_call>")
    sample_pattern = re.compile(r'<tool_call>\s*\{\s*"(name|arguments)"')

    def _read_calls(self, reader: CallReader) -> Step[None]:
        if (yield from reader.json_call(self.markers[1])):
            yield from reader.scanner.space()
            if (yield from reader.scanner.take(self.markers[1])):
                reader.scanner.release()

    def rule(self, arguments: Mapping[str, str], parallel: bool, spell: Spell) -> str:
        opening, closing = map(spell, self.markers)
        call = rf'"\n" {_named(arguments, "arguments")} "}}\n" {closing}'
        return rf'{call} ("\n" {opening} {call})*' if parallel else call


class Llama3(ToolFormat):
    """An answer that is `{"name": "f", "parameters": {...}}`, or several with `;` between."""

    markers = ("<|python_tag|>",)
    sample_pattern = re.compile(r'\{"name": "\w+", "parameters": \{"\w+": "sample')
    needs_marker = False

    def read(self, reader: CallReader) -> Step[None]:
        yield from self._read_calls(reader)
        yield from reader.scanner.rest(reader.content.add)

    def _read_calls(self, reader: CallReader) -> Step[None]:
        scanner, tag = reader.scanner, self.markers[0]
        while True:
            yield from scanner.space()
            yield from scanner.take(tag)
            yield from scanner.space()
            if not (yield from reader.json_call(tag, needs_arguments=True)):
                return
            yield from scanner.space()
            if (yield from scanner.take(";")):
                scanner.release()

    def rule(self, arguments: Mapping[str, str], parallel: bool, spell: Spell) -> str:
        call = f'{_named(arguments, "parameters")} "}}"'
        return f'{call} ("; " {call})*' if parallel else call


class Mistral(ToolFormat):
    """`[TOOL_CALLS][{"name": "f", "arguments": {...}}, ...]`. It reads the newer form too."""

    markers = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
    sample_pattern = re.compile(r"\[TOOL_CALLS\]\s*\[\s*\{")

    def new_id(self) -> str:
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))

    def template_id(self, call_id: str) -> str:
        if re.fullmatch(_SHORT_ID, call_id):
            return call_id
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]

    def _read_calls(self, reader: CallReader) -> Step[None]:
        scanner = reader.scanner
        if (yield from scanner.sees(self.markers[0])):
            return
        if not (yield from scanner.take("[")):
            yield from self._read_bare_call(reader)
            return
        while True:
            yield from scanner.space()
            if not (yield from reader.json_call(self.markers[0])):
                return
            yield from scanner.space()
            if (yield from scanner.take("]")):
                scanner.release()
                return
            if not (yield from scanner.take(",")):
                return

    def _read_bare_call(self, reader: CallReader) -> Step[None]:
        scanner, (opening, id_marker, arguments_marker) = reader.scanner, self.markers
        parts: list[str] = []
        yield from scanner.run(_NAME_CHARACTERS, parts.append)
        name = "".join(parts)
        scanner.buffer(name)
        if (yield from scanner.take(id_marker)):
            yield from scanner.run(_NAME_CHARACTERS)
        yield from scanner.take(arguments_marker)
        yield from scanner.space()
        if name in reader.names and (yield from scanner.sees("{")):
            yield from reader.stream_call(name, opening)

    def rule(self, arguments: Mapping[str, str], parallel: bool, spell: Spell) -> str:
        call = rf'{_named(arguments, "arguments")} (/, "id": "{_SHORT_ID}"/)? "}}"'
        calls = f'{call} (", " {call})*' if parallel else call
        return f'" "? "[" {calls} "]"'


class NewerMistral(Mistral):
    """`[TOOL_CALLS]f[ARGS]{...}` for each call, in some models with `[CALL_ID]...` after `f`."""

    sample_pattern = re.compile(r"\[TOOL_CALLS\]\w+(\[CALL_ID\]\w+)?\[ARGS\]")

    def rule(self, arguments: Mapping[str, str], parallel: bool, spell: Spell) -> str:
        opening, id_marker, arguments_marker = map(spell, self.markers)
        middle = f"({id_marker} /{_SHORT_ID}/)? {arguments_marker}"
        call = " | ".join(f"{json.dumps(name)} {middle} {rule}" for name, rule in arguments.items())
        return f"({call}) ({opening} ({call}))*" if parallel else f"({call})"


TOOL_PARSERS: dict[str, tuple[ToolFormat, ...]] = {
    "hermes": (Hermes(),),
    "mistral": (Mistral(), NewerMistral()),
    "llama3": (Llama3(),),
}
"""By `--tool-parser` name. The chat template picks among variants, and the first is the default."""


def _named(arguments: Mapping[str, str], key: str) -> str:
    """A call's JSON up to the end of its arguments.

    Each JSON token is a lexeme of its own. The lexer never backtracks, so with a longer lexeme any
    answer that begins like a call would be forced to become one.
    """

    def quoted(text: str) -> str:
        return json.dumps(f'"{text}"')

    calls = (f'{quoted(name)} ", " {quoted(key)} ": " {rule}' for name, rule in arguments.items())
    return f'"{{" {quoted("name")} ": " ({" | ".join(calls)})'
