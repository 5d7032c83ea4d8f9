"""Builds a step from sequences, and maps its results back to them."""

import sys
from collections.abc import Callable
from typing import NamedTuple, cast

from msgspec.structs import replace

from common.kvcache.pages import BlockTable, PagePool
from common.scheduler.hybrid import HybridRows
from common.scheduler.sequence import Sequence
from common.step import BatchLimits, Draft, ScoredChunk, Step, StepResult
from common.wire.messages import Logprobs


class Samples(NamedTuple):
    """New tokens and their sequences, in columns. A sequence's tokens are adjacent."""

    sequences: list[Sequence]
    tokens: list[int]
    logprobs: dict[int, Logprobs]


class Batch:
    """A step, and the sequences in it. It retains their block tables until it has settled."""

    def __init__(self, limits: BatchLimits, pool: PagePool) -> None:
        self.step = Step()
        self.sequences: list[Sequence] = []
        self.block_tables: list[BlockTable] = []
        self.limits, self._page_size = limits, pool.page_size
        self.hybrid = HybridRows(pool, self.step) if pool.footprint.hybrid else None
        self.prompt_tokens = 0
        self._room = limits.chunk_tokens
        """The most prompt tokens. It shrinks once a prompt that cannot be cut has not fitted."""
        self.time_for: Callable[[Step, int, int], int] | None = None
        """Beside streams: how many of so many tokens from a position on fit the ITL target."""
        self.seconds = 0.0
        """Once the step has ended: how long the device took for it."""
        self.accepted: list[int] = []
        """Once the step has ended: how many tokens of each of its drafts were accepted."""

    @property
    def full(self) -> bool:
        return len(self.sequences) >= self.limits.max_rows or self.prompt_tokens >= self._room

    def set_decodes(self, sequences: list[Sequence]) -> None:
        """Begin the step with a decode row for each sequence, which must have a page for it."""
        step, rows = self.step, len(sequences)
        self.sequences = sequences
        self.block_tables = tables = cast(list[BlockTable], [s.block_table for s in sequences])
        step.decodes, step.counts, step.samples = rows, [1] * rows, list(range(rows))
        step.starts = starts = [s.num_computed_tokens for s in sequences]
        step.samplings = [s.sampling for s in sequences]
        tokens, pages, page_starts = step.tokens, step.pages, step.page_starts
        for row, s, table, start in zip(step.samples, sequences, tables, starts, strict=True):
            tokens.append(~s.sample_index if start == len(s.tokens) else s.tokens[-1])
            s.sample_index, s.num_computed_tokens = row, start + 1
            if s.logits_state:
                step.logits_states[row] = s.logits_state
            page_starts.append(len(pages))
            pages += table.pages
            table.users += 1  # As `retain` does, without a call for each row.
        if self.hybrid:
            for row, sequence in enumerate(sequences):
                self.hybrid.add(row, sequence, tables[row])

    def add_drafts(self, row: int, tokens: list[int], after_sample: int) -> None:
        """Add a decode row for each draft token, before any chunk. They must have pages."""
        step = self.step
        step.drafts.append(Draft(row, step.decodes, len(tokens), after_sample))
        step.tokens += tokens
        step.decodes += len(tokens)
        for _ in tokens:
            self._add_row(self.sequences[row], 1, sample=True)
            if self.hybrid:
                self.hybrid.add_draft(len(self.sequences) - 1, row, self.block_tables[row])

    def add_chunk(self, sequence: Sequence, most: int = sys.maxsize) -> bool:
        """Add as much of the prompt as there is room for. Returns whether that was all of it."""
        start = sequence.num_computed_tokens
        room = self._room - self.prompt_tokens
        if self.limits.whole_prompts:
            if (most := len(sequence.tokens)) > room:
                self._room = self.prompt_tokens
                return False
        elif self.hybrid and sequence.block_table:
            room = min(room, self.hybrid.room(sequence.block_table, start))
        wanted = min(most, room)
        if self.time_for:
            left = min(wanted, len(sequence.tokens) - start)
            if (wanted := self.time_for(self.step, start, left)) < left:
                self._room = self.prompt_tokens + wanted
        room = sequence.media.chunk_room(start, wanted, room) if sequence.media else wanted
        if not room or (sequence.adapter and not self._has_slot_for(sequence.adapter)):
            return False
        chunk = sequence.tokens[start : start + room]
        last = start + len(chunk) == len(sequence.tokens)
        if sequence.scores_prompt:
            targets = sequence.tokens[start + 1 : start + 1 + len(chunk)]
            alternatives = sequence.sampling.logprobs or 0
            self.step.scored[len(self.sequences)] = ScoredChunk(targets, alternatives)
        if not last:
            self.step.following[len(self.sequences)] = sequence.tokens[start + len(chunk)]
        self.step.tokens += chunk
        self.prompt_tokens += len(chunk)
        self._add_row(sequence, len(chunk), sample=last)
        if self.hybrid:
            self.hybrid.add(len(self.sequences) - 1, sequence, self.block_tables[-1])
        return last

    def is_current(self, row: int) -> bool:
        """False if the row's sequence has ended or lost its pages since it was added."""
        return self.sequences[row].block_table is self.block_tables[row]

    def keep_prompt_scores(self, result: StepResult) -> None:
        """Collect a prompt's logprobs chunk by chunk, to be sent with its first token's."""
        for row, scores in result.prompt_scores.items():
            if not self.is_current(row):
                continue
            sequence = self.sequences[row]
            sequence.prompt_scores[self.step.starts[row] :] = scores
            if row in self.step.samples:
                sample, whole = self.step.samples.index(row), sequence.prompt_scores
                result.logprobs[sample] = replace(result.logprobs[sample], prompt=whole)
                sequence.prompt_scores = []

    def current_samples(self, result: StepResult) -> Samples:
        """The step's tokens, except those of stale rows and those after a rejected draft token."""
        sequences, block_tables, rows = self.sequences, self.block_tables, self.step.samples
        if len(result.tokens) != len(rows):
            raise RuntimeError(f"a step of {len(rows)} samples gave {len(result.tokens)} tokens")
        if self.step.drafts:
            kept = self._verify(result.tokens)
        elif len(rows) == len(sequences) and [s.block_table for s in sequences] == block_tables:
            return Samples(sequences, result.tokens, result.logprobs)
        else:
            kept = list(range(len(rows)))
        kept = [sample for sample in kept if self.is_current(rows[sample])]
        tokens, scored = result.tokens, result.logprobs
        return Samples(
            [sequences[rows[sample]] for sample in kept],
            [tokens[sample] for sample in kept],
            {at: scored[sample] for at, sample in enumerate(kept) if sample in scored}
            if scored
            else {},
        )

    def _has_slot_for(self, adapter: str) -> bool:
        adapters = {adapter, *(sequence.adapter for sequence in self.sequences)} - {""}
        return len(adapters) <= self.limits.max_adapters

    def _verify(self, sampled: list[int]) -> list[int]:
        """Accept each draft token that equals the token sampled before it, up to the first miss.

        Returns the samples to keep, grouped by sequence, and rolls each sequence back to its last
        one. Every decode row is sampled, so a row's index is also that of its sample.
        """
        step = self.step
        chains = {row: [row] for row in range(step.drafts[0].first_row)}
        for draft in step.drafts:
            sequence, chain = self.sequences[draft.row], chains[draft.row]
            for row in draft.rows[1:]:
                token = sampled[chain[-1]]
                if token != step.tokens[row] or token in sequence.sampling.stop_token_ids:
                    break
                chain.append(row)
            self.accepted.append(len(chain) - 1)
            if self.is_current(draft.row):
                sequence.num_computed_tokens = step.starts[chain[-1]] + 1
                sequence.sample_index = chain[-1]
        return [row for chain in chains.values() for row in chain]

    def _add_row(self, sequence: Sequence, count: int, sample: bool) -> None:
        step, block_table = self.step, sequence.block_table
        assert block_table is not None
        if sample:
            sequence.sample_index = len(step.samples)
            if sequence.logits_state:
                step.logits_states[sequence.sample_index] = sequence.logits_state
            step.samples.append(len(step.starts))
            step.samplings.append(sequence.sampling)
        step.starts.append(sequence.num_computed_tokens)
        step.counts.append(count)
        sequence.num_computed_tokens += count
        step.page_starts.append(len(step.pages))
        step.pages += block_table.pages[: -(-sequence.num_computed_tokens // self._page_size)]
        block_table.retain()
        self.sequences.append(sequence)
        self.block_tables.append(block_table)
