"""Runs a worker's steps one after another, some time after each was launched."""

from collections import deque

from common.step import BAD_TOKEN, LayersDone, StepResult
from tests.simulation.model import LAYERS, Violation, candidates, cell, logprobs_of, origin


class Device:
    def __init__(self, worker, cluster):
        self._worker, self._cluster, self._memory = worker, cluster, worker.memory
        self.step_seconds = worker.spec.step_seconds
        self.nan = self.hung = False
        self._steps = deque()
        self._sampled = []

    def launch(self, step):
        limits = self._worker.scheduler.limits
        prompt_tokens = sum(step.counts[step.decodes :])
        if len(step.starts) > limits.max_rows or prompt_tokens > limits.chunk_tokens:
            raise Violation(f"a step is beyond the worker's limits: {step}")
        if step.following and prompt_tokens < limits.chunk_tokens:
            if not (limits.itl_target and step.decodes):
                raise Violation(f"a prompt was cut short, although no stream needed that: {step}")
            self._cluster.tally["chunks cut for the ITL target"] += 1
        writers = self._worker.scheduler.in_flight[-1].block_tables
        self._steps.append((step, writers))
        if len(self._steps) == 1:
            self._compute(0)

    def _compute(self, done):
        """Go on with the oldest step, up to its next layer group."""
        step = self._steps[0][0]
        until = next((group for group in step.layer_groups if group > done), LAYERS)
        seconds = self.step_seconds * (0.5 + self._cluster.random.random())
        self._worker.post(seconds * (until - done) / LAYERS, self._computed, done, until)

    def _computed(self, done, until):
        worker, (step, writers) = self._worker, self._steps[0]
        if self._cluster.poisons and not done:
            self._meet_poison(step)
        if self.hung or not worker.alive:
            return
        if not done:
            self._copy(step, writers)
        self._write(step, writers, range(done, until))
        if until < LAYERS:
            self._compute(until)
            return worker.settle(LayersDone(until))
        result = self._sample(step)
        self._steps.popleft()
        if self._steps:
            self._compute(0)
        worker.settle(result)

    def _copy(self, step, writers):
        memory, size = self._memory, self._memory.page_cells
        for source, destination in step.copies:
            if not memory.ref_counts[source] or memory.writer_of(destination) not in writers:
                raise Violation(f"a step copied page {source} to {destination} without owning both")
            cells = memory.cells[source * size : (source + 1) * size]
            memory.cells[destination * size : (destination + 1) * size] = cells

    def _write(self, step, writers, layers):
        memory, size, index = self._memory, self._memory.page_size, 0
        for row, start in enumerate(step.starts):
            salt = self._worker.scheduler.in_flight[0].sequences[row].cache_salt
            for position in range(start, start + step.counts[row]):
                token = step.tokens[index]
                if token < 0:
                    token = self._sampled[~token]
                index += 1
                page = step.pages[step.page_starts[row] + position // size]
                earlier = step.pages[step.page_starts[row] + max(0, position - 1) // size]
                if memory.writer_of(page) is not writers[row]:
                    raise Violation(f"a step wrote to page {page}, which it no longer owned")
                for layer in layers:
                    at = (page * LAYERS + layer) * size + position % size
                    behind = (earlier * LAYERS + layer) * size + (position - 1) % size
                    before = (
                        memory.cells[behind] if position else origin(salt, self._worker.weights)
                    )
                    memory.cells[at] = cell(token, position, layer, before)

    def _sample(self, step):
        cells, size, cluster = self._memory.cells, self._memory.page_size, self._cluster
        tokens, logprobs = [], {}
        for row, sampling in zip(step.samples, step.samplings, strict=True):
            length, first = step.starts[row] + step.counts[row], step.page_starts[row]
            pages, cache = step.pages[first : first - (-length // size)], []
            for layer in range(LAYERS):
                for page in pages:
                    at = (page * LAYERS + layer) * size
                    cache += cells[at : at + size]
                del cache[(layer + 1) * length :]
            rounded = cluster.scenario.rounding and cluster.random.random() < 0.4
            token = candidates(cache, sampling.seed, self._worker.weights)[rounded]
            if sampling.logprobs is not None:
                logprobs[len(tokens)] = logprobs_of(token)
            tokens.append(BAD_TOKEN if self.nan else token)
        self._sampled = tokens
        return StepResult(tokens, logprobs)

    def _meet_poison(self, step):
        sequences = self._worker.scheduler.in_flight[0].sequences
        for row, sampling in zip(step.samples, step.samplings, strict=True):
            poison = self._cluster.poisons.get(sampling.seed)
            if not poison or self.nan:
                continue
            ordered = self._worker.ordered_lengths[sequences[row].attempt]
            if (step.starts[row] + step.counts[row] > ordered) != (poison.phase == "decode"):
                continue
            self._cluster.tally["workers poisoned"] += 1
            self.nan, self.hung = poison.effect == "nan", poison.effect == "hang"
            if poison.effect == "crash":
                self._worker.crash()
            return
