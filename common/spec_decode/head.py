"""What a runner asks of a draft head: one more layer, which guesses the token after the next."""

from typing import Protocol

from torch import Tensor

from common.kernels.interface import Attention


class Head(Protocol):
    """Its keys and values are the last layer of each page, so they go wherever pages go."""

    taps: tuple[int, ...]
    """The model's layers whose inputs it reads."""

    def rope_table(self, positions: int) -> Tensor | None:
        """Its own, if it has one. That becomes the cache's local table."""

    def begin(self, tapped: Tensor, hidden: Tensor) -> Tensor:
        """By token, a state from those inputs, side by side, and the model's last hidden state."""

    def advance(self, states: Tensor, tokens: Tensor, attend: Attention) -> Tensor:
        """From the state at each position and the token after it, to a guess of the next state.

        It may write over `states`.
        """

    def draft(self, states: Tensor) -> Tensor:
        """The likeliest token after each."""
