"""Marks a client's text, so that neither the template nor the tokenizer takes it for markup."""

import re
from collections.abc import Collection
from typing import Any

from router.text.budget import Budget
from router.text.chat import Message
from router.text.controls import ControlTokens, any_of
from router.text.source import TemplateSource
from router.text.tool_parsers.parser import END_THINK, THINK

_MARKS_PER_TOKEN = 16
_VALUES_PER_TOKEN = 2
"""More than any text or JSON has, so that only what cannot fit is refused for its number."""


class MarkRules:
    """Where the marks go, for one template and tokenizer."""

    def __init__(
        self, controls: ControlTokens, source: TemplateSource, assistants: Collection[str]
    ) -> None:
        """`assistants` are the control tokens that an assistant writes within its turn."""
        self.mark = controls.mark
        self.assistants = frozenset(assistants) - {THINK, END_THINK}
        tokens = {*controls.ids, THINK, END_THINK}
        # With every `<` marked, no token can begin in a client's text, even if the template cuts
        # something out of that text or joins it to another.
        openers = {token[0] for token in tokens if not (token[0].isalnum() or token[0].isspace())}
        # SmolLM3 would cut `/think` out of `/thinkpad`.
        in_words = [rf"{re.escape(switch)}(?=\w)" for switch in source.switches]
        self.pattern = re.compile("|".join([any_of(tokens | openers), *in_words]))
        # A template that writes `'<' + key + '>'` leaves it to the key to complete a token.
        tails = {literal.rstrip()[-n:] for literal in source.literals for n in range(1, 64)}
        rests = {t[at:] for t in tokens for at in range(1, len(t)) if t[:at] in tails}
        self._rests = {rest.casefold() for rest in rests}
        self._lengths = sorted({len(rest) for rest in self._rests})
        self._beginnings = {rest[:n] for rest in self._rests for n in range(1, len(rest) + 1)}
        self.own_words = source.literals | source.keys

    def may_complete_token(self, text: str) -> bool:
        if not self._rests:
            return False
        head = text.strip()[: self._lengths[-1] + 1].casefold()
        return head in self._beginnings or any(head[:n] in self._rests for n in self._lengths)


class Marker:
    """Marks one chat. Raises PromptTooLong once that has more pieces than could fit."""

    def __init__(self, rules: MarkRules, budget: Budget) -> None:
        self._rules = rules
        self._budget = budget
        self._marks = 0
        self.values = 0
        """How many it has met in JSON."""

    def message(self, message: Message) -> Message:
        marked = dict(message)
        for key in ("content", "name", "tool_call_id"):
            if key in message:
                marked[key] = self._text(message[key])
        if reasoning := message.get("reasoning_content"):
            marked["reasoning_content"] = self._text(reasoning, self._rules.assistants)
        if message["role"] == "assistant":
            marked["content"] = self._said(message["content"], bool(reasoning))
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
        return marked

    def json(self, value: Any) -> Any:
        if isinstance(value, str):
            # The template looks these up and compares with them, so they must stay as they are.
            is_known = value in self._rules.own_words
            return self._inside(value, ()) if is_known else self._text(value)
        if not isinstance(value, dict | list):
            return value
        self.values += len(value)
        self._budget.check(self.values // _VALUES_PER_TOKEN)
        if isinstance(value, list):
            return [self.json(item) for item in value]
        return {self.json(key): self.json(item) for key, item in value.items()}

    def _call(self, call: Message) -> Message:
        self.values += len(call)
        function = {key: self.json(value) for key, value in call["function"].items()}
        return call | {"id": self._text(call["id"]), "function": function}

    def _said(self, content: str, has_reasoning: bool) -> str:
        """Only the thinking that opens a message keeps its tags.

        Templates drop whatever precedes the last `</think>`, even one that an answer only quotes.
        """
        kept, answer = self._rules.assistants, content.lstrip()
        opening = content[: len(content) - len(answer)] + THINK if answer.startswith(THINK) else ""
        thinking, closing, answer = content[len(opening) :].partition(END_THINK)
        # Without an opening tag, it is thinking only if the prompt could have opened it.
        if not opening and (has_reasoning or THINK in thinking):
            return self._text(content, kept)
        return opening + self._text(thinking, kept) + closing + self._inside(answer, kept)

    def _text(self, text: str, kept: Collection[str] = ()) -> str:
        marked = self._inside(text, kept)
        if not self._rules.may_complete_token(text):
            return marked
        first = len(marked) - len(marked.lstrip()) + 1
        return marked[:first] + self._rules.mark + marked[first:]

    def _inside(self, text: str, kept: Collection[str]) -> str:
        if not self._rules.pattern.search(text):
            return text
        mark = self._rules.mark

        def marked(match: re.Match[str]) -> str:
            if match[0] in kept:
                return match[0]
            self._marks += len(match[0])
            self._budget.check(self._marks // _MARKS_PER_TOKEN)
            return mark.join(match[0]) + mark

        return self._rules.pattern.sub(marked, text)
