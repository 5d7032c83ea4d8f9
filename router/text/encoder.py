"""Turns text into tokens, in time and memory that a budget bounds.

Tokenizing takes a hundred times the text's memory, and a call of the tokenizer cannot be
interrupted. So a long text goes in parts, which also spreads it over cores.
"""

import itertools
import re
import subprocess
import sys
from collections.abc import Iterator
from functools import cached_property
from multiprocessing import Pipe

from tokenizers import Encoding, Tokenizer

from router.errors import Unavailable
from router.text.budget import Budget, PromptTooLong

MAX_PARTS = 8
"""In one call of the tokenizer."""
MIN_PART_CHARACTERS = 2048
MAX_PART_CHARACTERS = 16384
MAX_THREAD_CHARACTERS = 1 << 20
"""A longer part, which could not be cut, goes to a process that can be killed."""

_BETWEEN_WORDS = re.compile(r"(?<=[A-Za-z0-9]) (?=[A-Za-z0-9])")
_SEARCH_CHARACTERS = 512
_SLICE_CHARACTERS = 1 << 16
_SLICE_ERROR_TOKENS = 16
"""Far more than a cut in the middle of a word adds to the count."""
_POLL_SECONDS = 0.05
_CHILD = """
from multiprocessing.connection import Connection
from tokenizers import Tokenizer
router = Connection(0)
tokenizer, text = Tokenizer.from_str(router.recv()), router.recv()
router.send(tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)
"""


class Encoder:
    def __init__(self, tokenizer: Tokenizer, longest_token: int | None = None) -> None:
        """`longest_token` may be copied from an encoder of the same model, to save a search."""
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
        longest_token = longest_token or max(map(len, tokenizer.get_vocab(False)))
        self.longest_token: int = max(longest_token, self._reach)
        """No token stands for more characters."""
        stripping = [re.escape(token.content) for token in added if token.lstrip or token.rstrip]
        self._stripping = re.compile(f"({'|'.join(stripping)})") if stripping else None

    def encode(self, text: str, add_special_tokens: bool, budget: Budget) -> list[int]:
        """Exactly the tokenizer's own tokens. Raises PromptTooLong, ClientLeft or Unavailable."""
        self.check_length(text, budget)
        tokens: list[int] = []
        for batch in _batches(self.parts(text)):
            budget.check(len(tokens))
            if len(batch[0]) > _SLICE_CHARACTERS:
                self._count(batch[0], len(tokens), budget)
            if len(batch[0]) > MAX_THREAD_CHARACTERS:
                tokens += self._encode_in_child(batch[0], budget)
            else:
                for part in self._encode(batch):
                    tokens += part.ids
        if add_special_tokens:
            tokens = self.with_special_tokens(tokens)
        if len(tokens) > budget.tokens:
            raise PromptTooLong(len(tokens))
        return tokens

    def with_special_tokens(self, tokens: list[int]) -> list[int]:
        return [*self._before, *tokens, *self._after]

    def check_length(self, text: str, budget: Budget) -> None:
        """Refuse, without tokenizing it, a text that the longest tokens could not cover."""
        if len(text) > budget.characters:
            raise PromptTooLong
        if len(text) > (most := budget.tokens * self.longest_token):
            # Only ASCII counts: a normalizer may compose other characters into fewer.
            counted = self._unpadded(text).encode("ascii", "ignore")
            if len(counted.translate(None, self._free_characters)) > most:
                raise PromptTooLong

    def parts(self, text: str) -> list[str]:
        """The text, cut between words at places where that changes no token."""
        count = min(len(text) // MIN_PART_CHARACTERS, MAX_PARTS)
        count = max(count, len(text) // MAX_PART_CHARACTERS)
        if count < 2 or not self._splits_words:
            return [text]
        starts = (len(text) * part // count for part in range(1, count))
        found = (_BETWEEN_WORDS.search(text, at, at + _SEARCH_CHARACTERS) for at in starts)
        cuts = [space.start() for space in found if space and self._may_cut(text, space.start())]
        return [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]

    def _may_cut(self, text: str, at: int) -> bool:
        """False inside an added token, or if the tokenizer treats a text's start specially."""
        left, right = text[max(at - self._reach, 0) : at], text[at : at + self._reach]
        return self._ids(left) + self._ids(right) == self._ids(left + right)

    def _count(self, text: str, tokens: int, budget: Budget) -> None:
        """Count an overlong part slice by slice, and raise as soon as it cannot fit."""
        if len(text.encode()) > 4 * (budget.tokens - tokens):
            text = self._unpadded(text)
            for start in range(0, len(text), _SLICE_CHARACTERS):
                (part,) = self._encode([text[start : start + _SLICE_CHARACTERS]])
                tokens += len(part) - _SLICE_ERROR_TOKENS
                budget.check(tokens)

    def _unpadded(self, text: str) -> str:
        """Without the whitespace that an added token beside it may swallow."""
        return "".join(map(str.strip, self._stripping.split(text))) if self._stripping else text

    @cached_property
    def _free_characters(self) -> bytes:
        """The ASCII characters that this tokenizer drops, or folds into one unknown token."""
        run = 4 * self.longest_token
        return bytes(code for code in range(128) if len(self._encode([chr(code) * run])[0]) < 4)

    @cached_property
    def _serialized(self) -> str:
        return self._tokenizer.to_str()

    def _ids(self, text: str) -> list[int]:
        # This keeps the GIL, which a busy event loop would be slow to give back each time.
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def _encode(self, texts: list[str]) -> list[Encoding]:
        # Unlike `encode`, this releases the GIL and computes no offsets.
        return self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)

    def _encode_in_child(self, text: str, budget: Budget) -> list[int]:
        ours, theirs = Pipe()
        with theirs:
            # In a group of its own: Ctrl-C is for the router, which still has requests to finish.
            command = [sys.executable, "-P", "-c", _CHILD]
            child = subprocess.Popen(command, stdin=theirs.fileno(), process_group=0)
        with ours, child:
            try:
                ours.send(self._serialized)
                ours.send(text)
                while not ours.poll(_POLL_SECONDS):
                    budget.check()
                return ours.recv()
            except (EOFError, OSError):  # As when it runs out of memory.
                killed = "the process that tokenized the text was killed"
                raise Unavailable(f"{killed}: send less, or send it again") from None
            finally:
                child.kill()


def _batches(parts: list[str]) -> Iterator[list[str]]:
    """A long part goes alone, and so runs on the caller's thread.

    Batches of several parts share the tokenizer's threads with those of every other request.
    """
    for long, run in itertools.groupby(parts, lambda part: len(part) > _SLICE_CHARACTERS):
        while batch := list(itertools.islice(run, 1 if long else MAX_PARTS)):
            yield batch
