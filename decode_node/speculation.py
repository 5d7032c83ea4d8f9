"""When to guess tokens ahead, and how many.

A guess is one more decode row of its sequence, and counts only if it equals the token that the row
before it draws. How far a sequence has got is then unknown until the step ends, so such a step
overlaps with no other. That is worth it only while enough guesses are right.
"""

from math import ceil
from typing import Protocol

from common.kvcache.pages import PagePool
from common.scheduler.batch import Batch
from common.scheduler.sequence import Sequence
from decode_node.ngram import NgramProposer

DEFAULT_DRAFT_TOKENS = {"ngram": 7, "eagle": 3, "mtp": 1}
STEP_ROWS = 64
"""Up to about so many, reading the weights is all of a step's cost."""
WORTH = 0.4
"""The right guesses to expect for each running sequence, below which none is made."""
RECOVERY = 0.003
"""What a sequence's expectation gains with each token not guessed, so that it is tried again."""


class Proposer(Protocol):
    cost: float
    """What each token of a step's longest guess adds to `WORTH`."""
    memory: int
    """About so many steps make up what is expected of a sequence."""

    def draft(self, sequence: Sequence, most: int) -> list[int]:
        """What may follow the tokens that are known."""

    def num_computed_tokens(self, sequences: list[Sequence]) -> None:
        """Those of the newest step."""

    def forget(self, sequence: Sequence) -> None: ...


class HeadProposer:
    """A draft head goes on from the state that the last step has left on the device.

    So its guesses are only places here, which the runner fills.
    """

    # Each token is a pass of the head. It is right at a steady rate, so bad luck should not end it.
    cost, memory = 0.1, 12

    def __init__(self) -> None:
        self._latest: list[Sequence] = []

    def draft(self, sequence: Sequence, most: int) -> list[int]:
        return [0] * most if sequence in self._latest else []

    def num_computed_tokens(self, sequences: list[Sequence]) -> None:
        self._latest = sequences

    def forget(self, sequence: Sequence) -> None:
        """The next step replaces all."""


Plan = dict[Sequence, tuple[list[int], int]]
"""The guesses, and the draw of the newest step that they follow."""


class Speculator:
    def __init__(self, proposer: Proposer, most: int, pool: PagePool, max_rows: int) -> None:
        self._proposer, self._most, self._pool = proposer, most, pool
        self._rows = min(STEP_ROWS, max_rows)
        self._records: dict[int, tuple[float, int]] = {}
        """By attempt: its mean of right guesses, and its length when it last guessed."""
        self._awaited: Plan = {}
        self.verifying = False
        self.drafted = self.accepted = 0

    def plan(self, rows: list[Sequence], device_idle: bool) -> Plan:
        """The guesses worth making. While a step runs, any are a reason to wait for its end."""
        room = min(self._most, self._rows // len(rows) - 1) if rows else 0
        plan: Plan = {}
        gain = 0.0
        for sequence in rows if room > 0 else ():
            # A guide's state follows the tokens one at a time, and cannot be taken back.
            if sequence.logits_state:
                continue
            expected = self._expected(sequence)
            most = min(room, ceil(2 * expected) + 1, sequence.max_length - len(sequence.tokens) - 1)
            if most > 0 and (drafts := self._proposer.draft(sequence, most)):
                plan[sequence] = drafts, sequence.sample_index
                gain += min(expected, most)
        if device_idle:
            for sequence in self._awaited.keys() - plan.keys():
                self._observe(sequence, 0)
        longest = max((len(drafts) for drafts, _ in plan.values()), default=0)
        if gain < (WORTH + self._proposer.cost * longest) * len(rows):
            plan = {}
        self._awaited = {} if device_idle else plan
        return plan

    def add(self, batch: Batch, plan: Plan) -> None:
        """Complete any step. Guesses get rows as far as that leaves each sequence a free page."""
        pool, rows = self._pool, list(batch.sequences) if plan else []
        for row, sequence in enumerate(rows):
            if sequence in plan:
                (drafts, after_sample), block_table = plan[sequence], batch.block_tables[row]
                wanted = pool.pages_for(sequence.num_computed_tokens + len(drafts))
                while len(block_table.pages) < wanted and pool.free > len(rows):
                    pool.grow(block_table)
                if drafts := drafts[
                    : len(block_table.pages) * pool.page_size - sequence.num_computed_tokens
                ]:
                    batch.add_drafts(row, drafts, after_sample)
        self.verifying = bool(batch.step.drafts)
        self._proposer.num_computed_tokens(batch.sequences)

    def settled(self, batch: Batch) -> None:
        """The step's tokens have been added to their sequences."""
        self.verifying = False
        for draft, right in zip(batch.step.drafts, batch.right, strict=True):
            self.drafted += draft.tokens
            self.accepted += right
            if batch.is_current(draft.row):
                self._observe(batch.sequences[draft.row], right)

    def forget(self, sequence: Sequence) -> None:
        self._records.pop(sequence.attempt, None)
        self._awaited.pop(sequence, None)
        self._proposer.forget(sequence)

    def _expected(self, sequence: Sequence) -> float:
        hope, length = max(1.0, self._most / 2), len(sequence.tokens)
        mean, since = self._records.get(sequence.attempt, (hope, length))
        return max(mean, min(hope, mean + (length - since) * RECOVERY))

    def _observe(self, sequence: Sequence, right: int) -> None:
        mean = self._expected(sequence)
        mean += (right - mean) / self._proposer.memory
        self._records[sequence.attempt] = mean, len(sequence.tokens)


def make_speculator(method: str, most: int | None, pool: PagePool, rows: int) -> Speculator | None:
    if method == "off":
        return None
    proposer = NgramProposer() if method == "ngram" else HeadProposer()
    return Speculator(proposer, most or DEFAULT_DRAFT_TOKENS[method], pool, rows)
