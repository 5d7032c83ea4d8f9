"""One forward pass as plain numbers, and what comes back from it.

The scheduler writes a step. Runners and kernels read it, and know nothing else of the scheduler.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from common.sampling.state import LogitsState
from common.wire.messages import Logprobs, Sampling

BAD_TOKEN = -1
"""Drawn from logits that are not numbers."""


@dataclass(frozen=True)
class BatchLimits:
    vocab_size: int
    max_model_len: int
    max_rows: int
    chunk_tokens: int
    """The most prompt tokens in one step."""


class ScoredChunk(NamedTuple):
    """A chunk of a prompt whose logprobs are wanted."""

    targets: list[int]
    """The token after each of the chunk's, as far as the prompt goes."""
    alternatives: int


class Draft(NamedTuple):
    """Decode rows whose tokens are guessed to follow that of `row`, each after the one before."""

    row: int
    first_row: int
    tokens: int
    after_sample: int
    """The draw of the step before that gave `row` its token, from which a draft head goes on."""

    @property
    def rows(self) -> list[int]:
        return [self.row, *range(self.first_row, self.first_row + self.tokens)]


@dataclass(eq=False)
class Step:
    """All that a runner needs. A row is consecutive tokens of one sequence."""

    tokens: list[int] = field(default_factory=list)
    """Row after row. `~i` stands for draw i of the step before, which only the device knows."""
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
    """The rows after which a token is drawn."""
    samplings: list[Sampling] = field(default_factory=list)
    """By draw."""
    logits_states: dict[int, LogitsState] = field(default_factory=dict)
    """By draw."""
    scored: dict[int, ScoredChunk] = field(default_factory=dict)
    """By row."""
    copies: list[tuple[int, int]] = field(default_factory=list)
    """Pages to copy beforehand, each from the first to the second."""
    layer_groups: tuple[int, ...] = ()
    """Report when this many layers are done."""
    drafts: list[Draft] = field(default_factory=list)
    """A runner with a draft head writes their tokens into `tokens`."""
    following: dict[int, int] = field(default_factory=dict)
    """By row without a draw, the prompt's next token."""

    @property
    def context(self) -> int:
        """For each token, the tokens that it attends to."""
        decodes = self.decodes
        chunks = zip(self.starts[decodes:], self.counts[decodes:], strict=True)
        in_chunks = sum(count * start + count * (count + 1) // 2 for start, count in chunks)
        return sum(self.starts[:decodes]) + decodes + in_chunks


class LayersDone(NamedTuple):
    """The oldest running step has written the KV cache of its first `layers` layers."""

    layers: int


class StepResult(NamedTuple):
    """The oldest running step has ended. The fields are by draw."""

    tokens: list[int]
    logprobs: dict[int, Logprobs]
    prompt_scores: Mapping[int, list[Logprobs]] = {}
    """By row, unlike the others."""
    failures: Mapping[int, str] = {}
    """Why a sequence cannot go on. Its token means nothing."""
