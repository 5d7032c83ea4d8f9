"""Sorts one choice's text into reasoning, content and tool calls, as it arrives."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import groupby

from router.text.chat import AFTER_THINKING, END_THINK, THINK, Thinking
from router.text.tool_parsers.events import CallBegun, Content, Event
from router.text.tool_parsers.formats import ToolFormat
from router.text.tool_parsers.reader import CallReader, Step


@dataclass(frozen=True)
class OutputLayout:
    """What an output may consist of."""

    thinking: Thinking = "no"
    tool_format: ToolFormat | None = None
    """None if no tool may be called."""
    tools: Collection[str] = ()
    constrained: bool = False
    """Whether the content follows a grammar. A marker inside such content is only text."""

    @property
    def markers(self) -> frozenset[str]:
        calls = self.tool_format.markers if self.tool_format else ()
        return frozenset(calls if self.thinking == "no" else (THINK, END_THINK, *calls))


class OutputParser:
    def __init__(self, layout: OutputLayout) -> None:
        self.thinking = layout.thinking == "begun"
        """Whether the text so far ends inside the thinking."""
        self._layout = layout
        self._reader = CallReader(
            layout.tools, layout.tool_format.new_id if layout.tool_format else str
        )
        self._only_content = False
        self._steps = self._read()

    @property
    def calls(self) -> int:
        return self._reader.calls

    @property
    def has_whole_calls(self) -> bool:
        """After `finish`: there are calls, and the text did not end in the middle of one."""
        return self.calls > 0 and not self._reader.cut_call

    def push(self, text: str) -> list[Event]:
        if self._only_content:
            return [Content(text)] if text else []
        self._reader.scanner.feed(text)
        next(self._steps, None)
        events, self._reader.events = self._reader.events, []
        return _joined(events) if len(events) > 1 else events

    def finish(self) -> list[Event]:
        """The events for the text that was held back. Nothing may be pushed afterwards."""
        self._reader.scanner.ended = True
        return self.push("")

    def _read(self) -> Step[None]:
        reader, tool_format = self._reader, self._layout.tool_format
        if self._layout.thinking != "no":
            yield from self._read_thinking()
        if tool_format and (yield from self._may_call(tool_format)):
            yield from tool_format.read(reader)
            if not reader.calls and (space := reader.content.take_space()):
                reader.events.append(Content(space))
            return
        if text := reader.scanner.release_all():
            reader.events.append(Content(text))
        self._only_content = True

    def _may_call(self, tool_format: ToolFormat) -> Step[bool]:
        if not self._layout.constrained or not tool_format.needs_marker:
            return True
        return (yield from self._reader.scanner.sees(tool_format.markers[0]))

    def _read_thinking(self) -> Step[None]:
        scanner = self._reader.scanner
        if not self._layout.constrained:
            yield from scanner.space()
        if not ((yield from scanner.take(THINK)) or self.thinking):
            if self._layout.tool_format:
                self._reader.give_back()
            return
        self.thinking = True
        yield from scanner.space()
        scanner.release()
        if (yield from scanner.until(END_THINK, self._reader.reasoning.add)):
            self.thinking = False
            for character in AFTER_THINKING:
                yield from scanner.take(character)
            scanner.release()


def _joined(events: list[Event]) -> list[Event]:
    joined: list[Event] = []
    for _, group in groupby(events, type):
        run = list(group)
        if isinstance(first := run[0], CallBegun):
            joined += run
        else:
            first.text = "".join(e.text for e in run if not isinstance(e, CallBegun))
            joined.append(first)
    return joined
