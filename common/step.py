"""One forward pass as plain numbers, and what comes back from it.

The scheduler writes a step. Runners and kernels read it, and know nothing else of the scheduler.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

from common.sampling.state import LogitsState
from common.wire.messages import Logprobs, Record, Sampling

STEPS_IN_FLIGHT = 2
"""One that the device runs, and one that the host has prepared meanwhile."""
SHORT_STEP_TOKENS = 512
"""Beyond this many, a hand-off's reports after some layers are worth more than a graph of one
piece, which cannot give them."""
BAD_TOKEN = -1
"""What sampling gives if the logits are not numbers."""
NO_STATE = -1
"""As a `StateRun`'s source, zeros. As its target, nowhere."""
CHAINED = -2
"""As a `StateRun`'s source: the state with which the run before it in the list has ended."""


@dataclass(frozen=True)
class BatchLimits:
    vocab_size: int
    max_model_len: int
    max_rows: int
    chunk_tokens: int
    """The most prompt tokens in one step."""
    itl_target: float = 0.0
    """The seconds that a step should take at most while streams wait for it. 0 sets no limit."""
    steps_in_flight: int = STEPS_IN_FLIGHT
    """On a prefill worker. With a pipeline it is one for each stage, and one that is prepared."""
    max_adapters: int = 0
    """The most different LoRA adapters in one step."""
    routed_experts: bool = False
    """Whether the runner notes each token's experts, so that requests may ask for them."""
    pooling: bool = False
    """Whether the model gives a vector for each prompt, and no tokens."""
    whole_prompts: bool = False
    """Whether it needs all of a prompt's tokens in one step. None may then come from a cache."""

    @property
    def max_length(self) -> int:
        """Of a prompt and its output. A pooled vector counts as a token, but takes no position."""
        return self.max_model_len + self.pooling

    @property
    def tokens_in_flight(self) -> int:
        """The most prompt tokens in all steps in flight."""
        return self.steps_in_flight * self.chunk_tokens


class ScoredChunk(NamedTuple):
    """A chunk of a prompt whose logprobs are wanted."""

    targets: list[int]
    """The token after each of the chunk's, as far as the prompt goes."""
    alternatives: int


class Draft(NamedTuple):
    """The draft tokens of the sequence in `row`. Each is a decode row, from `first_row` on."""

    row: int
    first_row: int
    tokens: int
    after_sample: int
    """The sample of the previous step that gave `row` its token. A draft head starts there."""

    @property
    def rows(self) -> list[int]:
        return [self.row, *range(self.first_row, self.first_row + self.tokens)]


class StateRun(NamedTuple):
    """Consecutive tokens of one sequence, which take its recurrent state from `source` to `target`.

    Both say where a state's pages begin in `Step.state_pages`, and they may be the same. Apart from
    that, no run's target is another's source or target.
    """

    first: int
    """Its first token's index in `Step.tokens`."""
    tokens: int
    source: int
    target: int
    repeats: bool = False
    """Its one token is in the source already, so it only reads the state's matrix. A fork begins
    so, since it computes its prompt's last token again."""


class MediaRun(NamedTuple):
    """Consecutive tokens of a row that stand for a picture, or for a part of one."""

    row: int
    first: int
    """Its first token's index in `Step.tokens`."""
    tokens: int
    bidirectional: bool
    """Whether each of its tokens sees them all."""


class PassSize(NamedTuple):
    """With data-parallel attention, the steps of one forward pass all need to know its size."""

    tokens: int
    has_chunks: bool
    draft_tokens: int
    """Of the longest draft."""

    def covering(self, other: "PassSize") -> "PassSize":
        return PassSize._make(map(max, self, other))


@dataclass(eq=False)
class Step:
    """All that a runner needs. A row is consecutive tokens of one sequence."""

    tokens: list[int] = field(default_factory=list)
    """Row after row. `~i` stands for sample i of the previous step, which only the device knows."""
    starts: list[int] = field(default_factory=list)
    """By row, the position of its first token."""
    counts: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    """Row after row, the pages from position 0 to the row's last token."""
    page_starts: list[int] = field(default_factory=list)
    """By row, where its pages begin in `pages`."""
    decodes: int = 0
    """The first so many rows are one generated token each; the others are chunks of prompts."""
    samples: list[int] = field(default_factory=list)
    """The rows after which a token is sampled."""
    samplings: list[Sampling] = field(default_factory=list)
    """By sample."""
    logits_states: dict[int, LogitsState] = field(default_factory=dict)
    """By sample."""
    scored: dict[int, ScoredChunk] = field(default_factory=dict)
    """By row."""
    recorded: dict[int, Record] = field(default_factory=dict)
    """By row."""
    copies: list[tuple[int, int]] = field(default_factory=list)
    """Pages to copy beforehand, each from the first to the second."""
    layer_groups: tuple[int, ...] = ()
    """Send a `LayersDone` after each of these numbers of layers."""
    drafts: list[Draft] = field(default_factory=list)
    """A runner with a draft head writes their tokens into `tokens`."""
    following: dict[int, int] = field(default_factory=dict)
    """By row without a sample, the prompt's next token."""
    window_pages: list[list[int]] = field(default_factory=list)
    """Like `pages`, for each page of the window group's width. Those that lie wholly before what a
    row's first token sees are left out."""
    window_starts: list[int] = field(default_factory=list)
    """By row, where position 0 would be in each of `window_pages`. It may be negative."""
    state_pages: list[int] = field(default_factory=list)
    """Recurrent states, each as many pages as the state group is wide."""
    state_runs: list[StateRun] = field(default_factory=list)
    """They cover every token once. The first `decodes` are the decode rows, with each draft's
    tokens chained to its row. A chunk is a chain of several runs if it leaves snapshots."""
    media: list[MediaRun] = field(default_factory=list)
    features: list[Any] = field(default_factory=list)
    """By run, the vision tower's output: a tensor in host memory. Only the first rank has them."""
    mrope_rows: list[int] = field(default_factory=list)
    mrope_positions: list[tuple[int, int, int]] = field(default_factory=list)
    """For each token of those rows, its time, row and column under multimodal RoPE."""
    rope_starts: list[int] = field(default_factory=list)
    """Like `starts`, in the RoPE table. A runner sets them if there are `mrope_rows`."""
    shared_size: PassSize | None = None
    """Covers the steps of all data-parallel groups. None if every group runs one of this size."""
    adapters: list[str] = field(default_factory=list)
    """By row, the digest of its LoRA adapter or "". It may be empty if no row has one."""

    @property
    def size(self) -> PassSize:
        longest = max((draft.tokens for draft in self.drafts), default=0)
        return PassSize(len(self.tokens), self.decodes < len(self.starts), longest)

    @property
    def real_tokens(self) -> int:
        """A decode row that samples nothing is only a filler, for the sake of other ranks."""
        return 0 if self.decodes and not self.samples else len(self.tokens)

    @property
    def chunks_mix_adapters(self) -> bool:
        """One adapter may overflow, so no row may then read past its end into the next one's keys
        and values, as kernels for unpaged attention do: zero times NaN is not zero."""
        return len(set(self.adapters[self.decodes :])) > 1

    def table(self, index: int) -> tuple[list[int], list[int]]:
        """A block table's pages and starts: 0 is the full group's, and the window's follow."""
        if not index:
            return self.pages, self.page_starts
        return self.window_pages[index - 1], self.window_starts

    def improvise_groups(self, window_width: int) -> None:
        """Complete a step whose cache will not be used, such as one for warming up.

        Window layers write over the full group's pages, and recurrent states are not kept.
        """
        self.window_pages, self.window_starts = [self.pages] * window_width, self.page_starts
        runs = zip(accumulate(self.counts, initial=0), self.counts, strict=False)
        self.state_runs = [StateRun(first, count, NO_STATE, NO_STATE) for first, count in runs]

    @property
    def context(self) -> int:
        """The number of tokens that each token attends to, summed over the step."""
        return self.decode_context + self.prompt_context

    @property
    def decode_context(self) -> int:
        return sum(self.starts[: self.decodes]) + self.decodes

    @property
    def prompt_context(self) -> int:
        chunks = zip(self.starts[self.decodes :], self.counts[self.decodes :], strict=True)
        return sum(count * start + count * (count + 1) // 2 for start, count in chunks)

    def current_logits_states(
        self, sampled_before: Callable[[], list[int]]
    ) -> dict[int, LogitsState]:
        """`logits_states`, after giving each the newest token of its row if it lacks that.

        `sampled_before` waits for the previous step's tokens. Call this after launching the
        forward pass, so that the device keeps working while masks are computed.
        """
        if not self.logits_states:
            return self.logits_states
        ends, before = list(accumulate(self.counts)), None
        for sample, state in self.logits_states.items():
            row = self.samples[sample]
            if state.length < self.starts[row] + self.counts[row]:
                token = self.tokens[ends[row] - 1]
                if token < 0:
                    before = before or sampled_before()
                    token = max(0, before[~token])  # After a BAD_TOKEN, this step is discarded.
                state.add_output(token)
        return self.logits_states


class LayersDone(NamedTuple):
    """The oldest running step has written the KV cache of its first `layers` layers."""

    layers: int


class RowActivations(NamedTuple):
    """For all of a row's tokens, as in a `Span`."""

    hidden_states: bytes
    routed_experts: bytes


class StepResult(NamedTuple):
    """The oldest running step has ended. The fields are by sample."""

    tokens: list[int]
    logprobs: dict[int, Logprobs]
    prompt_scores: Mapping[int, list[Logprobs]] = {}
    """By row, unlike the others."""
    failures: Mapping[int, str] = {}
    """Why a sequence cannot go on. Its token means nothing."""
    activations: Mapping[int, RowActivations] = {}
    """By row."""
