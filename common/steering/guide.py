"""What one sequence's next draw must obey. All of it follows from the tokens so far."""

from collections.abc import Sequence

from llguidance import LLMatcher

from common.steering.grammars import Grammars
from common.steering.penalties import Penalties
from common.steering.processors import Process
from common.wire.messages import Sampling


class Guide:
    """Once made, it belongs to the thread that launches steps."""

    def __init__(
        self,
        sampling: Sampling,
        prompt: list[int],
        output: list[int],
        grammars: Grammars | None = None,
        processes: Sequence[Process] = (),
    ) -> None:
        self.sampling, self.prompt, self.output = sampling, prompt, output
        self.grammars, self.processes = grammars, processes
        self.matcher: LLMatcher | None = None
        if grammars and sampling.grammar is not None:
            self.matcher = grammars.matcher(sampling.grammar, output)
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

    def add_output(self, token: int) -> None:
        self.output.append(token)
        if self.penalties:
            self.penalties.add_output(token)
        if self.matcher:
            self.matcher.consume_token(token)
