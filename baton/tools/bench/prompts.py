"""Random prompts of an exact length in tokens.

They are unseeded on purpose: a repeated prompt would be answered from a server's prefix cache.
"""

import itertools
import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Generic, TypeVar

from tokenizers import Tokenizer

DEFAULT_MAX_TOKEN_ID = 9999
CANDIDATE_WORDS = 16_384
"""Tokens to try as words: enough for thousands of first words, and quick to check."""

Item = TypeVar("Item")
Prompt = str | list[int]


def load_tokenizer(name: str) -> Tokenizer:
    """The tokenizer of a folder, a tokenizer.json or a Hugging Face model."""
    path = Path(name)
    try:
        if path.exists():
            tokenizer = Tokenizer.from_file(str(path / "tokenizer.json" if path.is_dir() else path))
        else:
            tokenizer = Tokenizer.from_pretrained(name)
    except Exception as error:  # The library raises nothing more specific.
        raise ValueError(
            f"cannot load the tokenizer {name} ({error}): "
            "give --tokenizer a model's name, or a folder with a tokenizer.json"
        ) from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class Prompts(ABC, Generic[Item]):
    """Random sequences of one-token items. Each starts with another item, until all are used."""

    def __init__(self, items: Sequence[Item], added: int = 0) -> None:
        self.items = items
        self.added = added
        """The tokens that a server adds, such as a start token."""
        self._firsts = itertools.cycle(random.sample(items, len(items)))

    def first(self) -> Item:
        return next(self._firsts)

    def sample(self, count: int) -> list[Item]:
        return random.choices(self.items, k=count)

    @abstractmethod
    def join(self, items: list[Item]) -> Prompt: ...

    def make(self, tokens: int) -> Prompt:
        """A prompt of so many tokens, counting those that are added."""
        if tokens <= self.added:
            raise ValueError(f"this tokenizer's shortest prompt has {self.added + 1} tokens")
        return self.join([self.first(), *self.sample(tokens - self.added - 1)])


class IdPrompts(Prompts[int]):
    def __init__(self, max_token_id: int) -> None:
        # Many vocabularies begin with their control tokens.
        super().__init__(range(max_token_id // 10, max_token_id + 1))

    def join(self, items: list[int]) -> list[int]:
        return items


class TextPrompts(Prompts[str]):
    def __init__(self, tokenizer: Tokenizer) -> None:
        words = _one_token_words(tokenizer)
        super().__init__(words, added=len(tokenizer.encode(words[0])) - 1)
        if len(tokenizer.encode(self.make(1000))) != 1000:
            raise ValueError(
                "this tokenizer merges tokens across spaces, so random text has no exact length: "
                "leave out --tokenizer to send token ids"
            )

    def join(self, items: list[str]) -> str:
        return " ".join(items)


def _one_token_words(tokenizer: Tokenizer) -> list[str]:
    """Words that are one token both at the start and after a space."""
    size = tokenizer.get_vocab_size()
    ids = random.sample(range(size), min(size, CANDIDATE_WORDS))
    texts = {text.strip() for text in tokenizer.decode_batch([[token] for token in ids])}
    candidates = [text for text in texts if text.isascii() and text.isalnum()]
    pairs = tokenizer.encode_batch([f"{w} {w}" for w in candidates], add_special_tokens=False)
    words = [word for word, pair in zip(candidates, pairs, strict=True) if len(pair) == 2]
    if len(words) < 2:
        raise ValueError("this tokenizer has no words of one token: leave out --tokenizer")
    return words
