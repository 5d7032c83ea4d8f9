"""One forward pass as plain numbers, how it is filled, and what comes back from it."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple, cast

from msgspec.structs import replace

from common.kvcache.pages import Hold, retain_all
from common.sampling.state import Guide
from common.scheduler.sequence import Sequence
from common.wire.messages import Logprobs, Sampling

BAD_TOKEN = -1
"""Drawn from logits that are not numbers."""


@dataclass(frozen=True)
class Limits:
    vocab_size: int
    max_model_len: int
    max_rows: int
    chunk_tokens: int
    """The most prompt tokens in one step."""


class Scored(NamedTuple):
    """A chunk of a prompt whose logprobs are wanted."""

    targets: list[int]
    """The token after each of the chunk's, as far as the prompt goes."""
    alternatives: int


class Guess(NamedTuple):
    """Decode rows whose tokens are guessed to follow that of `row`, each after the one before."""

    row: int
    first_row: int
    tokens: int
    after_draw: int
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
    draws: list[int] = field(default_factory=list)
    """The rows after which a token is drawn."""
    samplings: list[Sampling] = field(default_factory=list)
    """By draw."""
    guides: dict[int, Guide] = field(default_factory=dict)
    """By draw."""
    scored: dict[int, Scored] = field(default_factory=dict)
    """By row."""
    copies: list[tuple[int, int]] = field(default_factory=list)
    """Pages to copy beforehand, each from the first to the second."""
    bands: tuple[int, ...] = ()
    """Report when this many layers are done."""
    guesses: list[Guess] = field(default_factory=list)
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


class Progress(NamedTuple):
    """The oldest running step has written the KV cache of its first `layers` layers."""

    layers: int


class Result(NamedTuple):
    """The oldest running step has ended. The fields are by draw."""

    tokens: list[int]
    logprobs: dict[int, Logprobs]
    prompt_scores: Mapping[int, list[Logprobs]] = {}
    """By row, unlike the others."""
    failures: Mapping[int, str] = {}
    """Why a sequence cannot go on. Its token means nothing."""


class Draws(NamedTuple):
    """The next token of each of some sequences, in columns. Several of one come in a run."""

    sequences: list[Sequence]
    tokens: list[int]
    logprobs: dict[int, Logprobs]

    @classmethod
    def one(cls, sequence: Sequence, token: int, logprobs: Logprobs | None) -> "Draws":
        return cls([sequence], [token], {0: logprobs} if logprobs else {})


class Batch:
    """A step, and the sequences in it. It is a user of their pages until it has settled."""

    def __init__(self, limits: Limits, page_size: int) -> None:
        self.step = Step()
        self.sequences: list[Sequence] = []
        self.holds: list[Hold] = []
        self.limits, self._page_size = limits, page_size
        self.prompt_tokens = 0
        self.right: list[int] = []
        """Once it has ended: by guess, how many of its tokens were right."""

    @property
    def full(self) -> bool:
        limits = self.limits
        return len(self.sequences) >= limits.max_rows or self.prompt_tokens >= limits.chunk_tokens

    def set_decodes(self, sequences: list[Sequence]) -> None:
        """Begin the step with each sequence's newest token, which must be in its last page."""
        step, rows = self.step, len(sequences)
        self.sequences = sequences
        self.holds = holds = cast(list[Hold], [s.hold for s in sequences])
        retain_all(holds)
        step.decodes, step.counts, step.draws = rows, [1] * rows, list(range(rows))
        step.tokens = [
            ~s.drawing if s.launched == len(s.tokens) else s.tokens[-1] for s in sequences
        ]
        step.starts = [s.launched for s in sequences]
        step.samplings = [s.sampling for s in sequences]
        step.guides = {row: s.guide for row, s in enumerate(sequences) if s.guide}
        step.page_starts = list(accumulate([len(hold.pages) for hold in holds], initial=0))[:-1]
        pages = step.pages
        for hold in holds:
            pages += hold.pages
        for row, sequence in enumerate(sequences):
            sequence.drawing = row
            sequence.launched += 1

    def add_guesses(self, row: int, tokens: list[int], after_draw: int) -> None:
        """Before any chunk. The row's sequence must have pages for them."""
        step = self.step
        step.guesses.append(Guess(row, step.decodes, len(tokens), after_draw))
        step.tokens += tokens
        step.decodes += len(tokens)
        for _ in tokens:
            self._add_row(self.sequences[row], 1, draw=True)

    def add_chunk(self, sequence: Sequence, most: int = sys.maxsize) -> bool:
        """Add as much of the prompt as there is room for. Returns whether that was all of it."""
        start, room = sequence.launched, min(most, self.limits.chunk_tokens - self.prompt_tokens)
        chunk = sequence.tokens[start : start + room]
        last = start + len(chunk) == len(sequence.tokens)
        if sequence.scores_prompt:
            targets = sequence.tokens[start + 1 : start + 1 + len(chunk)]
            self.step.scored[len(self.sequences)] = Scored(targets, sequence.sampling.logprobs or 0)
        if not last:
            self.step.following[len(self.sequences)] = sequence.tokens[start + len(chunk)]
        self.step.tokens += chunk
        self.prompt_tokens += len(chunk)
        self._add_row(sequence, len(chunk), draw=last)
        return last

    def is_current(self, row: int) -> bool:
        """False if the row's sequence has ended or lost its pages since it was added."""
        return self.sequences[row].hold is self.holds[row]

    def keep_prompt_scores(self, result: Result) -> None:
        """Gather them chunk by chunk, and put them all into the first token's logprobs."""
        for row, scores in result.prompt_scores.items():
            if not self.is_current(row):
                continue
            sequence = self.sequences[row]
            sequence.prompt_scores[self.step.starts[row] :] = scores
            if row in self.step.draws:
                draw, whole = self.step.draws.index(row), sequence.prompt_scores
                result.logprobs[draw] = replace(result.logprobs[draw], prompt=whole)
                sequence.prompt_scores = []

    def current_draws(self, result: Result) -> Draws:
        """The result, without the tokens of rows that are no longer current or guessed wrong."""
        sequences, holds, rows = self.sequences, self.holds, self.step.draws
        if len(result.tokens) != len(rows):
            raise RuntimeError(f"a step of {len(rows)} draws gave {len(result.tokens)} tokens")
        if self.step.guesses:
            kept = self._verify(result.tokens)
        elif len(rows) == len(sequences) and [s.hold for s in sequences] == holds:
            return Draws(sequences, result.tokens, result.logprobs)
        else:
            kept = list(range(len(rows)))
        kept = [draw for draw in kept if self.is_current(rows[draw])]
        tokens, scored = result.tokens, result.logprobs
        return Draws(
            [sequences[rows[draw]] for draw in kept],
            [tokens[draw] for draw in kept],
            {at: scored[draw] for at, draw in enumerate(kept) if draw in scored} if scored else {},
        )

    def _verify(self, drawn: list[int]) -> list[int]:
        """The draws that count, each sequence's in a run.

        Sequences go back to the last of them. In decode rows, a draw has its row's number.
        """
        step = self.step
        chains = {row: [row] for row in range(step.guesses[0].first_row)}
        for guess in step.guesses:
            sequence, chain = self.sequences[guess.row], chains[guess.row]
            for row in guess.rows[1:]:
                token = drawn[chain[-1]]
                if token != step.tokens[row] or token in sequence.sampling.stop_token_ids:
                    break
                chain.append(row)
            self.right.append(len(chain) - 1)
            if self.is_current(guess.row):
                sequence.launched, sequence.drawing = step.starts[chain[-1]] + 1, chain[-1]
        return [row for chain in chains.values() for row in chain]

    def _add_row(self, sequence: Sequence, count: int, draw: bool) -> None:
        step, hold = self.step, sequence.hold
        assert hold is not None
        if draw:
            sequence.drawing = len(step.draws)
            if sequence.guide:
                step.guides[sequence.drawing] = sequence.guide
            step.draws.append(len(step.starts))
            step.samplings.append(sequence.sampling)
        step.starts.append(sequence.launched)
        step.counts.append(count)
        sequence.launched += count
        step.page_starts.append(len(step.pages))
        step.pages += hold.pages[: -(-sequence.launched // self._page_size)]
        hold.retain()
        self.sequences.append(sequence)
        self.holds.append(hold)
