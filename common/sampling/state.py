"""A sequence's state for logits processing. It follows from the tokens, so none is handed off."""

from collections.abc import Callable, Sequence

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from common.sampling.grammars import Grammars
from common.sampling.processors import Process
from common.wire.messages import Sampling

BIAS, SCALE, OFFSET = range(3)
"""A logit gets its bias, is divided by its scale if positive and else multiplied, and gets its
offset."""


class Penalties:
    """Penalties and biases, as a table of the few tokens that they touch."""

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


class LogitsState:
    """Only the thread that launches steps uses it, except while a background mask is computed."""

    def __init__(
        self,
        sampling: Sampling,
        prompt: list[int],
        output: list[int],
        grammars: Grammars | None = None,
        matcher: LLMatcher | None = None,
        processes: Sequence[Process] = (),
        begin_mask: "Callable[[LogitsState, int], None] | None" = None,
    ) -> None:
        self.sampling, self.prompt, self.output = sampling, prompt, output
        self.grammars, self.matcher, self.processes = grammars, matcher, processes
        self.mask = -1, b""
        """A length, and the grammar's mask there, if it was computed ahead of its step."""
        self.slow = False
        """Whether the last mask that was timed took long."""
        self.background_until = 0
        """Below this length, its masks are computed in the background: see `GrammarWorker`."""
        self._begin_mask, self._asked_at = begin_mask, -1
        self.penalties: Penalties | None = None
        if sampling.penalizes or sampling.logit_bias:
            self.penalties = Penalties(sampling, prompt)
            for token in output:
                self.penalties.add_output(token)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def may_stop(self) -> bool:
        return len(self.output) >= self.sampling.min_tokens

    def may_join(self, tokens: list[int], is_sampling: bool) -> bool:
        """Whether the sequence can be in the next step. If not, its mask is begun.

        `is_sampling` says that a running step is sampling the token after `tokens`.
        """
        length = len(tokens)
        if not self._begin_mask or length >= self.background_until:
            return True
        if is_sampling:
            return False
        if self.mask[0] == length:
            return True
        if self._asked_at != length:
            self._asked_at = length
            self._begin_mask(self, tokens[-1])
        return False

    def add_output(self, token: int) -> None:
        self.output.append(token)
        if self.penalties:
            self.penalties.add_output(token)
        if self.matcher:
            self.matcher.consume_token(token)
