"""Grammars, by llguidance: compiling them, and the tokens that each allows next."""

import os
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray
from tokenizers import Tokenizer

END = "<|end of grammar|>"
"""A token of our own tells where a grammar is satisfied, since stop tokens differ by request."""
MASK_THREADS = 8
CACHED_GRAMMARS = 16
REPLAY_TOKENS = 32
"""At a time, since llguidance keeps the GIL meanwhile."""


@dataclass
class Compiled:
    start: LLMatcher
    slow: bool = False
    """Whether the last mask that was timed for it, in any sequence, took long."""

    def matcher(self, output: list[int]) -> LLMatcher:
        """At the end of `output`."""
        matcher = self.start.deep_copy()
        for at in range(0, len(output), REPLAY_TOKENS):
            matcher.consume_tokens(output[at : at + REPLAY_TOKENS])
        if matcher.is_error():
            raise ValueError(describe_error(matcher))
        return matcher


class Grammars:
    def __init__(self, tokenizer_file: Path, vocab_size: int) -> None:
        tokenizer = Tokenizer.from_file(str(tokenizer_file))
        tokenizer.add_special_tokens([END])
        self.end: int = tokenizer.get_vocab()[END]
        self.mask_bits = max(vocab_size, self.end + 1)
        self._tokenizer = LLTokenizer(tokenizer.to_str(), self.mask_bits, self.end)
        self._executor = LLExecutor(min(MASK_THREADS, len(os.sched_getaffinity(0))))
        self.compile = lru_cache(CACHED_GRAMMARS)(self._compile)
        self._masks = np.empty((0, -(-self.mask_bits // 32) * 4), np.uint8)

    def full_masks(self, rows: int) -> NDArray[np.uint8]:
        """Valid until the next call. Megabytes of new memory in every step would be slow."""
        if rows > len(self._masks):
            self._masks = np.empty((rows, self._masks.shape[1]), np.uint8)
        self._masks[:rows] = 255
        return self._masks[:rows]

    def fill(self, matchers: list[tuple[LLMatcher, int]], masks: NDArray[np.uint8]) -> None:
        """Write a bit for each allowed token into each matcher's row."""
        fill_next_token_bitmask_par(self._executor, matchers, masks.view(np.int32))

    def _compile(self, grammar: str) -> Compiled:
        """This may take seconds, without the GIL."""
        limits = LLParserLimits(verbose_errors=False)
        return Compiled(LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits))


def describe_error(matcher: LLMatcher) -> str:
    reason = matcher.get_error().strip().partition("\n")[0]
    return f"the grammar cannot be followed: {reason[:300]}"
