"""Turns the inputs of a model that embeds or scores into tokens, as sentence-transformers does."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from tokenizers import normalizers

from common.wire.messages import Pooling
from common.wire.pooling import PoolingInfo, TemplateUse
from router.errors import BadField
from router.text.budget import Budget, PromptTooLong
from router.text.control_tokens import Marker, MarkRules
from router.text.encoder import Encoder
from router.text.template import ChatTemplate
from router.text.tokenizer import set_special_ends

PAIR_ROLES = "query", "document"


class Input(NamedTuple):
    tokens: list[int]
    pooling: Pooling = Pooling()


def adapt_tokenizer(loaded: Any, info: PoolingInfo, config: bytes) -> None:
    """`loaded` is transformers' tokenizer, and `config` is tokenizer_config.json."""
    tokenizer = loaded.backend_tokenizer
    if info.lower_case:
        own = [tokenizer.normalizer] if tokenizer.normalizer else []
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
    # transformers 5 ignores this entry, but e5-mistral's embedding is that of this very token.
    if json.loads(config).get("add_eos_token"):
        set_special_ends(loaded, end=True)


class PoolingText:
    """Its methods may run on any thread. With `cut`, they shorten texts to so many tokens in all,
    and keep the special tokens around them."""

    def __init__(
        self, info: PoolingInfo, loaded: Any, encoder: Encoder, template: ChatTemplate
    ) -> None:
        """`loaded` is transformers' tokenizer."""
        self.info, self._loaded, self._encoder = info, loaded, encoder
        self._controls = template.controls
        self._rules = MarkRules(template.controls, template.source, frozenset())
        self._special = frozenset(loaded.all_special_ids)
        self._frame = len(encoder.with_special_tokens([]))
        sample = loaded.backend_tokenizer.encode("a", "b")
        first, second = ([at for at, s in enumerate(sample.sequence_ids) if s == n] for n in (0, 1))
        self._before, self._after = sample.ids[: first[0]], sample.ids[second[-1] + 1 :]
        self._between = sample.ids[first[-1] + 1 : second[0]]
        self._typed_between: int | None = None
        """How many of the tokens between a pair's texts are of type 0, if the model has types."""
        if "token_type_ids" in loaded.model_input_names and 1 in sample.type_ids:
            self._typed_between = sample.type_ids.index(1) - first[-1] - 1
        self._use, self._dropped = info.template or TemplateUse(), cache(self._find_dropped)
        self._pairs_as_chats = bool(info.template)
        if not info.template and all(map(template.reads, PAIR_ROLES)):
            with suppress(BadField):
                self._pairs_as_chats = not self._dropped(*PAIR_ROLES)

    def single(
        self, text: str, prompt: str, special: bool, cut: int | None, budget: Budget
    ) -> Input:
        if self.info.template and special:
            return self._chat(prompt, [("user", text)], cut, budget)
        tokens = self._encoder.encode(prompt + text, False, budget)
        if cut is not None:
            tokens = tokens[: _room(cut, self._frame if special else 0)]
        tokens = self._encoder.with_special_tokens(tokens) if special else tokens
        return Input(tokens, Pooling(skipped=self._skipped(prompt, special, budget)))

    def pairs(
        self,
        query: str,
        documents: Sequence[str],
        prompt: str,
        cut: int | None,
        document_cut: int | None,
        budget: Budget,
    ) -> Iterator[Input]:
        own = self._encoder.encode(prompt + query, False, budget)
        skipped = self._skipped(prompt, True, budget)
        for document in documents:
            if self._pairs_as_chats:
                document = self.shortened(document, document_cut, budget)
                turns = [*zip(PAIR_ROLES, (query, document), strict=True)]
                yield self._chat(prompt, turns, cut, budget)
            else:
                tokens = self._encoder.encode(document, False, budget)[:document_cut]
                yield self._pair(own, tokens, cut, skipped)

    def _skipped(self, prompt: str, special: bool, budget: Budget) -> int:
        if not prompt or self.info.pools_prompt:
            return 0
        alone = self._encoder.encode(prompt, special, budget)
        return len(alone) - any(token in self._special for token in alone[-1:])

    def _pair(self, first: list[int], second: list[int], cut: int | None, skipped: int) -> Input:
        if cut is not None:
            room = _room(cut, len(self._before) + len(self._between) + len(self._after))
            # The longer text gives way first, and gets the odd token if both must.
            shorter = min(len(first), len(second), room // 2)
            kept = shorter if len(first) <= len(second) else room - shorter
            first, second = first[:kept], second[: room - kept]
        head = [*self._before, *first]
        second_segment = 0 if self._typed_between is None else len(head) + self._typed_between
        tokens = [*head, *self._between, *second, *self._after]
        return Input(tokens, Pooling(second_segment, skipped))

    def _chat(
        self, prompt: str, turns: list[tuple[str, str]], cut: int | None, budget: Budget
    ) -> Input:
        """Only the last text is shortened, so the template's end stays."""
        turns = [("system", prompt), *turns] if prompt else turns
        self._check_shown(*(role for role, _ in turns))
        *earlier, (role, text) = turns
        while True:
            marker = Marker(self._rules, budget)
            marked = [
                (who, marker.message({"role": who, "content": said})["content"])
                for who, said in (*earlier, (role, text))
            ]
            tokens = self._controls.encode(self._render(marked), budget)
            if cut is None or len(tokens) <= cut:
                return Input(tokens)
            if not text:
                raise PromptTooLong(len(tokens))
            kept = len(self._encoder.encode(text, False, budget)) - (len(tokens) - cut)
            text = self.shortened(text, max(0, kept), budget)[: len(text) - 1]

    def shortened(self, text: str, most: int | None, budget: Budget) -> str:
        if most is None or len(self._encoder.encode(text, False, budget)) <= most:
            return text
        (whole,) = self._loaded.backend_tokenizer.encode_batch([text], add_special_tokens=False)
        return text[: whole.token_to_chars(most)[0]]

    def check_chats(self) -> None:
        """Raise BadField unless the model takes `messages`."""
        if not self._loaded.chat_template:
            raise BadField("messages", "this model has no chat template: send texts as input")
        if self.info.template:
            self._check_shown("user")

    def _check_shown(self, *roles: str) -> None:
        if dropped := self._dropped(*roles):
            remedy = "use /v1/rerank" if dropped == "user" else "check --chat-template"
            message = f"the chat template leaves out the text of the role {dropped}: {remedy}"
            raise BadField("model", message, "model_not_supported")

    def _find_dropped(self, *roles: str) -> str | None:
        """A role whose text the template would not show, so that all inputs would score alike."""
        shown = self._render([(role, f"sample_{role}") for role in roles])
        return next((r for r in roles if r != "system" and f"sample_{r}" not in shown), None)

    def _render(self, turns: list[tuple[str, str]]) -> str:
        use = self._use
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if use.structured else text}
            for role, text in turns
        ]
        try:
            return str(self._loaded.apply_chat_template(messages, tokenize=False, **use.variables))
        except Exception as error:  # A template may raise anything.
            reason = self._controls.unmarked(str(error))[:300]
            raise BadField("input", f"the model's chat template refused it: {reason}") from None


def _room(cut: int, frame: int) -> int:
    if cut <= frame:
        message = f"truncate_prompt_tokens leaves no room beside the model's {frame} special tokens"
        raise BadField("truncate_prompt_tokens", message)
    return cut - frame
