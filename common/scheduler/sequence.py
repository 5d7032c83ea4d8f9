"""One attempt, as a worker holds it."""

from msgspec.structs import replace

from common.kvcache.pages import BlockTable
from common.sampling.state import LogitsState
from common.wire.messages import Fork, Job, Logprobs
from common.wire.prefix import Key


class Sequence:
    __slots__ = (
        "admitted_at",
        "arrived_at",
        "attempt",
        "block_table",
        "cache_salt",
        "cached",
        "ended",
        "forks",
        "keys",
        "listed_at",
        "logits_state",
        "max_length",
        "num_computed_tokens",
        "origin",
        "placed",
        "prompt_length",
        "prompt_scores",
        "queued_at",
        "request_class",
        "router",
        "sample_index",
        "sampling",
        "spared_below",
        "suspect_below",
        "tokens",
    )

    def __init__(self, job: Job, router: bytes, now: float) -> None:
        self.attempt, self.sampling, self.origin = job.attempt, job.sampling, job.origin
        self.tokens = job.prompt + job.output
        self.prompt_length = len(job.prompt)
        self.max_length = self.prompt_length + job.max_new_tokens
        """It ends with reason `length` when it has this many tokens, the prompt included."""
        self.suspect_below = len(self.tokens) + 2 if job.suspect else 0
        """A suspect is cleared by its second token here, since the first may be a prefill's."""
        self.router, self.listed_at = router, now
        self.request_class = job.request_class
        self.arrived_at = now - job.waited
        """When its request came to the router, by this worker's clock."""
        self.queued_at = now
        """When it came to this worker, or was last retracted."""
        self.admitted_at: float | None = None
        """When a decode worker last gave it a row."""
        self.spared_below = 0
        """Others gave way to it, so below this length it is the last to be retracted."""
        self.block_table: BlockTable | None = None
        self.placed = len(self.tokens)
        """How many tokens it had when it got its pages."""
        self.cache_salt = job.cache_salt
        self.keys: list[Key] = []
        """Of its first pages, as far as they have been needed."""
        self.cached = self.prompt_length
        """Once it has had pages: the prompt's tokens that nobody computed for it."""
        self.num_computed_tokens = 0
        """How many positions have their KV cache, once the launched steps have run."""
        self.sample_index = 0
        """Which of the newest step's samples is its next token, while `is_sampling`."""
        self.logits_state: LogitsState | None = None
        self.prompt_scores: list[Logprobs] = []
        self.forks: list[Sequence] = []
        """Other choices that wait to share its prompt's pages."""
        self.ended = False

    def add_fork(self, job: Job, fork: Fork) -> None:
        sampling = replace(job.sampling, seed=fork.seed, score_prompt=False)
        job = replace(job, attempt=fork.attempt, sampling=sampling)
        self.forks.append(Sequence(job, self.router, self.listed_at))

    @property
    def with_forks(self) -> "list[Sequence]":
        """Itself and its forks, without those that have ended."""
        return [sequence for sequence in (self, *self.forks) if not sequence.ended]

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def is_sampling(self) -> bool:
        """Whether a launched step is drawing its next token."""
        return self.num_computed_tokens >= len(self.tokens)

    @property
    def scores_prompt(self) -> bool:
        sampling = self.sampling
        return sampling.score_prompt and sampling.logprobs is not None and not self.generated

    @property
    def limit(self) -> int:
        """The most tokens in its output."""
        return self.max_length - self.prompt_length

    @property
    def suspect(self) -> bool:
        return len(self.tokens) < self.suspect_below

    def drop_pages(self) -> None:
        """Steps that are still running keep the pages, and their results are ignored."""
        if self.block_table:
            self.block_table.release()
        self.block_table, self.num_computed_tokens = None, 0
