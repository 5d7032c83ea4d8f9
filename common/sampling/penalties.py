"""Penalties and biases, as a table of the few tokens that they touch."""

import numpy as np
from numpy.typing import NDArray

from common.wire.messages import Sampling

BIAS, SCALE, OFFSET = range(3)
"""A logit gets its bias, is divided by its scale if positive and else multiplied, and gets its
offset."""


class Penalties:
    def __init__(self, sampling: Sampling, prompt: list[int]) -> None:
        self._sampling = sampling
        repeated = list(dict.fromkeys(prompt)) if sampling.repetition_penalty != 1 else []
        self._slots = {token: slot for slot, token in enumerate(repeated)}
        self._generated: set[int] = set()
        self._tokens = np.array(repeated, np.int64)
        self._table = np.zeros((len(repeated), 3), np.float32)
        self._table[:, SCALE] = sampling.repetition_penalty
        for token, bias in sampling.logit_bias:
            slot = self._slot(token)
            self._table[slot, BIAS] = bias

    @staticmethod
    def apply_to(sampling: Sampling) -> bool:
        return sampling.penalizes or bool(sampling.logit_bias)

    @property
    def tokens(self) -> NDArray[np.int64]:
        return self._tokens[: len(self._slots)]

    @property
    def table(self) -> NDArray[np.float32]:
        """A row for each of `tokens`."""
        return self._table[: len(self._slots)]

    def add_output(self, token: int) -> None:
        sampling = self._sampling
        if not sampling.penalizes:
            return
        slot = self._slot(token)
        if token not in self._generated:
            self._generated.add(token)
            self._table[slot, SCALE] = sampling.repetition_penalty
            self._table[slot, OFFSET] = -sampling.presence_penalty
        self._table[slot, OFFSET] -= sampling.frequency_penalty

    def _slot(self, token: int) -> int:
        slot = self._slots.get(token)
        if slot is None:
            slot = self._slots[token] = len(self._slots)
            if slot == len(self._tokens):
                self._tokens = np.resize(self._tokens, 2 * slot + 64)
                self._table = np.resize(self._table, (2 * slot + 64, 3))
            self._tokens[slot], self._table[slot] = token, (0, 1, 0)
        return slot
