"""A sequence's state for logits processing. It follows from the tokens, so none is handed off."""

from collections.abc import Callable, Sequence

from llguidance import LLMatcher

from common.sampling.grammars import Grammars
from common.sampling.penalties import Penalties
from common.sampling.processors import Process
from common.wire.messages import Sampling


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
        self.penalties = Penalties(sampling, prompt) if Penalties.apply_to(sampling) else None
        if self.penalties:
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
