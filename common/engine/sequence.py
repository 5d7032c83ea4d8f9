"""One attempt, as a worker holds it."""

from common.cache.pages import Hold
from common.wire.messages import FinishReason, Job


class Sequence:
    __slots__ = (
        "attempt",
        "drawing",
        "hold",
        "launched",
        "limit",
        "listed_at",
        "prompt_length",
        "router",
        "sampling",
        "tokens",
    )

    def __init__(self, job: Job, router: bytes, now: float) -> None:
        self.attempt, self.sampling = job.attempt, job.sampling
        self.tokens = job.prompt + job.output
        self.prompt_length = len(job.prompt)
        self.limit = job.max_new_tokens
        """The output ends with reason `length` at this many tokens."""
        self.router, self.listed_at = router, now
        self.hold: Hold | None = None
        self.launched = 0
        """How many positions have their KV cache, once the launched steps have run."""
        self.drawing: int | None = None
        """Which draw of the newest step is its next token, while that step has not settled."""

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    def ends_with(self, token: int) -> FinishReason | None:
        """Why the output is over if `token` comes next, or None if it goes on."""
        if token in self.sampling.stop_token_ids:
            return "stop"
        return "length" if self.generated + 1 >= self.limit else None

    def drop_pages(self) -> None:
        """Steps that are still running keep the pages, and their results are ignored."""
        if self.hold:
            self.hold.release()
        self.hold, self.launched, self.drawing = None, 0, None
