"""One attempt as a worker holds it, and the statuses that it goes through."""

from enum import StrEnum, auto

from msgspec.structs import replace

from common.kvcache.pages import BlockTable
from common.sampling.state import LogitsState
from common.scheduler.media import PromptMedia
from common.wire.messages import Fork, Job, Logprobs
from common.wire.prefix import Key


class Status(StrEnum):
    """The values are also the names of a request's stages in metrics and traces."""

    NEW = auto()
    """In no queue yet. Its grammar may still be compiling, or its prefix loading from the store."""
    FORK = auto()
    """Waiting for another choice's prompt, whose pages it will share."""

    PREFILL_QUEUE = auto()
    PREFILL = auto()
    WAIT_DECODE = auto()
    """Computed, and waiting for the decode worker to pull its pages."""

    DECODE_QUEUE = auto()
    WAIT_PREFILL = auto()
    """Admitted to a decode worker, while a prefill worker computes its prompt."""
    TRANSFER = auto()
    """The prompt is computed, and the last of its pages are being pulled."""
    LOCAL_PREFILL = auto()
    """The decode worker computes the prompt itself."""
    DECODE = auto()
    RETRACTED = auto()
    """It has given up its pages, and waits to be admitted again."""

    ENDED = auto()


TRANSITIONS: dict[Status, set[Status]] = {
    Status.NEW: {Status.PREFILL_QUEUE, Status.DECODE_QUEUE, Status.ENDED},
    # A fork that was not admitted with the others queues on its own.
    Status.FORK: {Status.DECODE, Status.DECODE_QUEUE, Status.ENDED},
    # On a prefill worker. An unclaimed prompt that is evicted goes back to the queue.
    Status.PREFILL_QUEUE: {Status.PREFILL, Status.ENDED},
    Status.PREFILL: {Status.WAIT_DECODE, Status.PREFILL_QUEUE, Status.ENDED},
    Status.WAIT_DECODE: {Status.PREFILL_QUEUE, Status.ENDED},
    # On a decode worker
    Status.DECODE_QUEUE: {Status.WAIT_PREFILL, Status.LOCAL_PREFILL, Status.ENDED},
    Status.WAIT_PREFILL: {Status.TRANSFER, Status.ENDED},
    Status.TRANSFER: {Status.DECODE, Status.ENDED},
    Status.LOCAL_PREFILL: {Status.DECODE, Status.ENDED},
    Status.DECODE: {Status.RETRACTED, Status.ENDED},
    Status.RETRACTED: {Status.LOCAL_PREFILL, Status.ENDED},
    Status.ENDED: set(),
}


class Sequence:
    # Beyond 30 attributes CPython gives each instance a dict, which slows every step down.
    __slots__ = (
        "_given_length", "adapter", "admitted_at", "arrived_at", "attempt", "block_table",
        "cache_salt", "cached", "forks", "in_slack", "keys", "listed_at", "logits_state",
        "max_length", "media", "num_computed_tokens", "origin", "placed_length", "prompt_length",
        "prompt_scores", "queued_at", "record", "request_class", "router", "sample_index",
        "sampling", "source", "spared_below", "status", "suspect_below", "tail", "tokens",
    )  # fmt: skip

    def __init__(self, job: Job, router: bytes, now: float, status: Status = Status.NEW) -> None:
        self.attempt, self.sampling, self.origin = job.attempt, job.sampling, job.origin
        self.status = status
        """`RequestTable.move` changes it."""
        self.tokens = job.prompt + job.output
        self.prompt_length = len(job.prompt)
        self.max_length = self.prompt_length + job.max_new_tokens
        """It ends with reason `length` when it has this many tokens, the prompt included."""
        self.suspect_below = len(self.tokens) + 2 if job.suspect else 0
        """A suspect is cleared by its second token, since a prefill worker may sample the first."""
        self.router, self.listed_at = router, now
        self.request_class = job.request_class
        self.arrived_at = now - job.waited
        """When its request came to the router, by this worker's clock."""
        self.queued_at = now
        """When it came to this worker, or was last retracted."""
        self.admitted_at = 0.0
        """When a decode worker last admitted it."""
        self.spared_below = 0
        """If it has preempted others: below this length it is the last to be retracted."""
        self.source: str | None = None
        """The prefill worker to pull its prompt from, until that pull begins."""
        self.tail: int | None = None
        """If it was sent here for its cached prefix: the most prompt tokens to compute."""
        self.in_slack = False
        """Until its prompt is computed: see `Generate.in_slack`."""
        self.block_table: BlockTable | None = None
        self.placed_length = len(self.tokens)
        """How many tokens it had when it last got its pages."""
        self.cache_salt = job.cache_salt
        self.adapter = job.adapter
        self.media = PromptMedia(job.media) if job.media else None
        self.keys: list[Key] = []
        """The prefix cache's keys for its first pages, as far as they have been needed."""
        self.cached = self.prompt_length
        """Once it has had pages: how many of the prompt's tokens came from a cache."""
        self.num_computed_tokens = 0
        """How many positions have their KV cache, once the launched steps have run."""
        self.sample_index = 0
        """Which of the newest step's samples is its next token, while `is_sampling`."""
        self.logits_state: LogitsState | None = None
        self.prompt_scores: list[Logprobs] = []
        self.record, self._given_length = job.record, len(self.tokens)
        self.forks: list[Sequence] = []
        """The request's other choices, while they wait to share this one's prompt."""

    def add_fork(self, job: Job, fork: Fork) -> "Sequence":
        sampling = replace(job.sampling, seed=fork.seed, score_prompt=False)
        job = replace(job, attempt=fork.attempt, sampling=sampling)
        self.forks.append(Sequence(job, self.router, self.listed_at, Status.FORK))
        return self.forks[-1]

    @property
    def ended(self) -> bool:
        return self.status is Status.ENDED

    @property
    def with_forks(self) -> "list[Sequence]":
        """Itself and its forks, without those that have ended."""
        if not self.forks:
            return [] if self.ended else [self]
        return [sequence for sequence in (self, *self.forks) if not sequence.ended]

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def is_sampling(self) -> bool:
        """Whether a launched step is sampling its next token."""
        return self.num_computed_tokens >= len(self.tokens)

    @property
    def scores_prompt(self) -> bool:
        sampling = self.sampling
        return sampling.score_prompt and sampling.logprobs is not None and not self.generated

    @property
    def first_unrecorded(self) -> int:
        """The first position that must be computed here, since no cache has activations."""
        if self.record and not self.source and len(self.tokens) == self._given_length:
            return min(self.record.start, len(self.tokens))
        return len(self.tokens) - 1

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
        if self.media:
            self.media.features = {}
