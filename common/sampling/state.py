"""What one sequence's next draw must obey. All of it follows from the tokens so far."""

from collections.abc import Callable, Sequence

from llguidance import LLMatcher

from common.sampling.grammars import Grammars
from common.sampling.penalties import Penalties
from common.sampling.processors import Process
from common.wire.messages import Sampling


class LogitsState:
    """It belongs to the thread that launches steps, except while its mask is computed aside."""

    def __init__(
        self,
        sampling: Sampling,
        prompt: list[int],
        output: list[int],
        grammars: Grammars | None = None,
        matcher: LLMatcher | None = None,
        processes: Sequence[Process] = (),
        prepare_aside: "Callable[[LogitsState, int], None] | None" = None,
    ) -> None:
        self.sampling, self.prompt, self.output = sampling, prompt, output
        self.grammars, self.matcher, self.processes = grammars, matcher, processes
        self.mask = -1, b""
        """A length, and the grammar's mask there, if it was computed ahead of its step."""
        self.slow = False
        """Whether the last mask that was timed took long."""
        self.aside_until = 0
        """Below this length, its masks are computed aside."""
        self._prepare_aside, self._asked_at = prepare_aside, -1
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

    def may_join(self, tokens: list[int], sample_index: bool) -> bool:
        """Whether the sequence can be in the next step. If not, its mask is asked for.

        `sample_index` says that a running step is drawing the token after `tokens`.
        """
        length = len(tokens)
        if not self._prepare_aside or length >= self.aside_until:
            return True
        if sample_index:
            return False
        if self.mask[0] == length:
            return True
        if self._asked_at != length:
            self._asked_at = length
            self._prepare_aside(self, tokens[-1])
        return False

    def add_output(self, token: int) -> None:
        self.output.append(token)
        if self.penalties:
            self.penalties.add_output(token)
        if self.matcher:
            self.matcher.consume_token(token)
