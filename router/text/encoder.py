"""Turns text into tokens. Other threads run meanwhile, and a long text is spread over cores."""

import itertools
import re

from tokenizers import Encoding, Tokenizer

MAX_PARTS = 8
MIN_PART_CHARACTERS = 2048

_BETWEEN_WORDS = re.compile(r"(?<=[A-Za-z0-9]) (?=[A-Za-z0-9])")
_SEARCH_CHARACTERS = 512
_SLICE_CHARACTERS = 1 << 16
_SLICE_ERROR_TOKENS = 16
"""Far more than a cut in the middle of a word adds to the count."""


class PromptTooLong(Exception):
    pass


class Encoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        sample = tokenizer.encode("a")
        own = [at for at, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        self._before: list[int] = sample.ids[: own[0]]
        self._after: list[int] = sample.ids[own[-1] + 1 :]
        # Without a boundary at spaces, a merge could depend on text at any distance.
        splitter = tokenizer.pre_tokenizer
        self._splits_words = splitter is not None and len(splitter.pre_tokenize_str("a b")) > 1
        added = tokenizer.get_added_tokens_decoder().values()
        self._reach = max([32, *(len(token.content) for token in added)])

    def encode(self, text: str, add_special_tokens: bool, limit: int) -> list[int]:
        """Exactly the tokenizer's own tokens for the text.

        Tokenizing takes a hundred times the text's memory, so a text that is likely to exceed
        `limit` tokens is counted in slices first, and PromptTooLong is raised once that is certain.
        """
        if len(text) > max(4 * limit, _SLICE_CHARACTERS):
            count = 0
            for start in range(0, len(text), _SLICE_CHARACTERS):
                (part,) = self._encode([text[start : start + _SLICE_CHARACTERS]])
                count += len(part) - _SLICE_ERROR_TOKENS
                if count > limit:
                    raise PromptTooLong
        tokens = list(self._before) if add_special_tokens else []
        for part in self._encode(self.parts(text)):
            tokens += part.ids
        tokens += self._after if add_special_tokens else []
        return tokens

    def parts(self, text: str) -> list[str]:
        """The text, cut between words at places where that changes no token."""
        count = min(len(text) // MIN_PART_CHARACTERS, MAX_PARTS)
        if count < 2 or not self._splits_words:
            return [text]
        starts = (len(text) * part // count for part in range(1, count))
        found = (_BETWEEN_WORDS.search(text, at, at + _SEARCH_CHARACTERS) for at in starts)
        cuts = [space.start() for space in found if space and self._may_cut(text, space.start())]
        return [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]

    def _may_cut(self, text: str, at: int) -> bool:
        """Not inside an added token, nor for a tokenizer that treats a text's start specially."""
        left, right = text[max(at - self._reach, 0) : at], text[at : at + self._reach]

        def ids(window: str) -> list[int]:
            # This keeps the GIL, which a busy event loop would be slow to give back each time.
            return self._tokenizer.encode(window, add_special_tokens=False).ids

        return ids(left) + ids(right) == ids(left + right)

    def _encode(self, texts: list[str]) -> list[Encoding]:
        # Unlike `encode`, this releases the GIL and computes no offsets.
        return self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
