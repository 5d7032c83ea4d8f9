"""Control tokens, and how to tokenize a prompt so that only its template writes them.

Before a template sees a client's text, a *mark* of random digits is put after each character of it
that could be part of a control token. A token with a mark in it is then tokenized as ordinary
characters.

Transformers' `sanitize_control_tokens` covers only whole tokens in their exact spelling, and not
in keys. Its marks show up as escapes where a template prints an object, and it changes the tokens
of the text around them.
"""

import re
import secrets
from bisect import bisect_right
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import accumulate, groupby, pairwise
from typing import Any

import jinja2
from tokenizers import AddedToken, Tokenizer, models

from router.text.budget import Budget
from router.text.chat import END_THINK, THINK, Message
from router.text.encoder import Encoder

_MARKUP = re.compile(r"\s*[^\w\s].*[^\W_].*[^\w\s]\s*", re.DOTALL)
"""A name between symbols, such as `<think>`. Other added tokens are ordinary text."""
_USUAL_MARKUP = re.compile(r"<[|\uff5c].+[|\uff5c]>|</?(think|tool_call|tool_response)>")
"""Models are trained on these even where their templates do not write them."""
_MARKS_PER_TOKEN = 16
_VALUES_PER_TOKEN = 2
"""Upper bounds. A chat with more marks or JSON values than this cannot fit its token budget."""


class ControlTokens:
    def __init__(
        self, tokenizer: Tokenizer, encoder: Encoder, template_text: str, ends: Collection[int]
    ) -> None:
        """`template_text` has what the template may write, and `ends` end the model's turn."""
        added = tokenizer.get_added_tokens_decoder()
        self.ids: dict[str, int] = {
            token.content: id
            for id, token in sorted(added.items())
            if token.special or _is_markup(token.content, template_text, id in ends)
        }
        self.ends = {text for text, id in self.ids.items() if id in ends}
        self.mark = unique_digits()
        """Digits pass unchanged through `tojson`, `string`, `trim` and `lower`."""
        self._template_text = template_text
        self._encoder = encoder
        self._pattern = re.compile(any_of(self.ids))
        self._unmarked = re.compile(f"{self._pattern.pattern}(?!{self.mark})")
        # The token for unknown characters may be special, and yet stands for ordinary text.
        unknown = set(_spelled(tokenizer, "\U0010fffd"))
        self._structural = frozenset(self.ids.values()) - unknown
        self._finder = _copy(tokenizer, models.WordLevel({"": 0}, unk_token=""), added.values())
        self._found = {self._finder.token_to_id(text): text for text in self.ids}

        # A second tokenizer knows control tokens by secret names. Their usual spelling is text.
        secret = unique_digits()
        self._names = {text: f"{secret}{id:08}" for text, id in self.ids.items()}
        renamed = {id: _renamed(token, self._names) for id, token in sorted(added.items())}
        renaming = _copy(tokenizer, tokenizer.model, renamed.values())
        renaming.pre_tokenizer = tokenizer.pre_tokenizer
        self._renaming = Encoder(renaming, encoder.longest_token)
        # Some models have a control token among their own pieces, and make it from plain text.
        pieces = ((id, tokenizer.model.id_to_token(id)) for id in self._structural)
        self._real_ids = {id: _spelled(tokenizer, piece) for id, piece in pieces if piece}
        ids = {token.content: id for id, token in renamed.items()}
        self._real_ids |= {
            id: [ids[token.content]] for id, token in renaming.get_added_tokens_decoder().items()
        }

    def written(self, marked: str) -> list[str]:
        """The control tokens that the template wrote in a prompt."""
        return self._unmarked.findall(marked)

    def unmarked(self, marked: str) -> str:
        return marked.replace(self.mark, "")

    def encode(self, marked: str, budget: Budget) -> list[int]:
        """A rendered prompt's tokens, which are the usual ones unless a client spelled any."""
        text = self.unmarked(marked)
        tokens = self._encoder.encode(text, False, budget)
        written = self.written(marked)
        if len(text) == len(marked) or written == self._pattern.findall(text):
            # A normalizer can still have made a control token out of another spelling.
            is_structural = self._structural.__contains__
            expected = filter(is_structural, map(self.ids.__getitem__, written))
            if list(filter(is_structural, tokens)) == list(expected):
                return tokens
        renamed = self._rename_written(text, marked)
        # The limit on characters was for the text, and the names are longer than its tokens.
        tokens = self._renaming.encode(renamed, False, Budget(budget.tokens, budget.abandoned))
        return [real for token in tokens for real in self._real_ids.get(token, (token,))]

    def _rename_written(self, text: str, marked: str) -> str:
        """The text, with the secret name in place of each control token of the template's."""
        marks = list(accumulate(map(len, marked.split(self.mark)[:-1])))
        (found,) = self._finder.encode_batch([text], add_special_tokens=False)
        parts: list[str] = []
        done = 0
        for id, (start, end) in zip(found.ids, found.offsets, strict=True):
            if (token := self._found.get(id)) is None:
                continue
            # The span includes any whitespace that the token swallows.
            span = text[start:end]
            spelling = token if token in span else span.strip()
            start += span.index(spelling)
            end = start + len(spelling)
            is_marked = bisect_right(marks, start) < bisect_right(marks, end)
            if not is_marked and (spelling == token or spelling in self._template_text):
                parts += text[done:start], self._names[token]
                done = end
        return "".join([*parts, text[done:]])


class TemplateSource:
    """What a chat template's source shows without being run."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.words = set(re.findall(r"\w+", text))
        tokens = []
        # A broken template fails only chats: the model still serves completions.
        with suppress(jinja2.TemplateSyntaxError):
            tokens = list(jinja2.Environment().lexer.tokenize(text))
        self.literals: set[str] = {t.value for t in tokens if t.type in ("data", "string")}
        """The fixed texts that it writes or compares with."""
        pairs = list(pairwise(tokens))
        self.keys: set[str] = {name.value for dot, name in pairs if dot.type == "dot"}
        """The attribute names that it looks up."""
        sought = {t.value for t, test in pairs if t.type == "string" and test.test("name:in")}
        self.switches: list[str] = sorted(text for text in sought if text.startswith("/"))
        """Commands such as `/no_think`, which it searches messages for."""


class MarkRules:
    """Which parts of a client's text get marks, for one template and tokenizer."""

    def __init__(
        self, controls: ControlTokens, source: TemplateSource, assistant_tokens: Collection[str]
    ) -> None:
        """`assistant_tokens` are the control tokens that an assistant's message may keep."""
        self.mark = controls.mark
        self.assistant_tokens = frozenset(assistant_tokens) - {THINK, END_THINK}
        tokens = {*controls.ids, THINK, END_THINK}
        # With every `<` marked, no token can begin in a client's text, even if the template cuts
        # something out of that text or joins it to another.
        openers = {token[0] for token in tokens if not (token[0].isalnum() or token[0].isspace())}
        # SmolLM3 would cut `/think` out of `/thinkpad`.
        in_words = [rf"{re.escape(switch)}(?=\w)" for switch in source.switches]
        self.pattern = re.compile("|".join([any_of(tokens | openers), *in_words]))
        # Under a template that writes `'<' + key + '>'`, a client's key could complete a token.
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
    """Marks one chat. Raises PromptTooLong if it has more marks or values than could fit."""

    def __init__(self, rules: MarkRules, budget: Budget) -> None:
        self._rules = rules
        self._budget = budget
        self._marks = 0
        self.values = 0
        """The count of JSON values so far."""

    def message(self, message: Message) -> Message:
        marked = dict(message)
        for key in ("content", "name", "tool_call_id"):
            if key in message:
                marked[key] = self._text(message[key])
        if reasoning := message.get("reasoning_content"):
            marked["reasoning_content"] = self._text(reasoning, self._rules.assistant_tokens)
        if message["role"] == "assistant":
            marked["content"] = self._assistant_text(message["content"], bool(reasoning))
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

    def _assistant_text(self, content: str, has_reasoning: bool) -> str:
        """Only the thinking that opens a message keeps its tags.

        Templates drop whatever precedes the last `</think>`, even one that an answer only quotes.
        """
        kept, answer = self._rules.assistant_tokens, content.lstrip()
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


def unique_digits() -> str:
    """Digits that no text has by chance. Only the first is a 9, so two matches never overlap."""
    return "9" + "".join(secrets.choice("012345678") for _ in range(19))


def any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of the texts. As a tree it is quick even with thousands."""
    ordered = sorted(set(texts))
    branches = [
        re.escape(first) + any_of(text[1:] for text in group)
        for first, group in groupby(filter(None, ordered), lambda text: text[0])
    ]
    if ordered[:1] == [""]:
        return f"(?:{'|'.join(branches)})?" if branches else ""
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) or '(?!)'})"


def _is_markup(token: str, template_text: str, ends_turn: bool) -> bool:
    used = ends_turn or token in template_text or _USUAL_MARKUP.fullmatch(token)
    return bool(used and _MARKUP.fullmatch(token))


def _copy(tokenizer: Tokenizer, model: models.Model, added: Iterable[AddedToken]) -> Tokenizer:
    """A tokenizer with the same normalizer. It shares the model's memory."""
    copy = Tokenizer(model)
    copy.normalizer = tokenizer.normalizer
    copy.add_tokens(list(added))
    return copy


def _renamed(token: AddedToken, names: dict[str, str]) -> AddedToken:
    flags = ("single_word", "lstrip", "rstrip", "normalized")
    name = names.get(token.content, token.content)
    return AddedToken(name, **{flag: getattr(token, flag) for flag in flags})


def _spelled(tokenizer: Tokenizer, piece: str) -> list[int]:
    """The model's tokens for each character alone."""
    ids: list[int] = []
    for character in piece:
        with suppress(Exception):  # The model has neither this character nor a token for unknowns.
            ids += (token.id for token in tokenizer.model.tokenize(character))
    return ids
