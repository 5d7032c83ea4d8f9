"""A step's state runs as records in device memory, so that a graph replays them without planning.

A *chain* is a run and those that go on from its state: a decode row and its draft tokens, or the
parts of a chunk. The records are the first run of each chain, those of decode rows first, then all
other runs, and then the chunks' runs again, cut into blocks.
"""

import numpy as np
import triton.language as tl

from common.kernels.cuda.items import Ints, enumerate_items
from common.step import CHAINED, NO_STATE, BatchLimits, Step

BLOCK = tl.constexpr(64)
"""The tokens of a prompt that are solved for at once."""

HEADER_FIELDS = 8
RECORDS, DECODE_CHAINS, CHAINS, RUNS, END, TOKENS = map(tl.constexpr, range(6))
"""The header: where the records begin, after how many of them each kind ends, and the step's
tokens without padding."""

FIELDS = tl.constexpr(8)
TOKEN, COUNT, POSITION, SOURCE, TARGET, REPEATS, NEXT, BEFORE = map(tl.constexpr, range(8))
"""A record. SOURCE and TARGET say where a state's pages are listed, or are negative. NEXT is the
chain's next record, or -1. A block has its chain's SOURCE, counts the rest of its run, and has
BEFORE tokens of its chain before it."""
CHUNK_RUNS = 3
"""The most runs that a chunk has."""


def room_for_runs(limits: BatchLimits, width: int) -> int:
    """The most that `describe_runs` writes for states of so many pages."""
    runs = CHUNK_RUNS * limits.max_rows
    blocks = runs + limits.chunk_tokens // BLOCK.value
    return (runs + limits.max_rows) * width + (runs + blocks) * FIELDS.value


def describe_runs(header: Ints, tail: Ints, at: int, step: Step, positions: Ints) -> int:
    """Writes the states' pages and the records into `tail` from `at` on, and returns their end."""
    first, count, source, target, repeats = np.array(step.state_runs, np.int32).T
    begins, start = source != CHAINED, at + len(step.state_pages)
    tail[at:start] = step.state_pages
    source, target = (np.where(each < 0, NO_STATE, each + at) for each in (source, target))
    order = np.argsort(~begins, kind="stable")
    following = np.append(np.where(begins, -1, np.argsort(order))[1:], -1)
    fields = first, count, positions[first], source, target, repeats, following, 0 * first
    runs = np.stack(fields, axis=1)
    records = runs[order]
    if len(runs) > step.decodes:
        records = np.concatenate([records, _blocks(runs[step.decodes :], begins[step.decodes :])])
    tail[start : start + records.size] = records.ravel()
    chains = begins[: step.decodes].sum(), begins.sum()
    header[:6] = start, *chains, len(runs), len(records), len(positions)
    return start + records.size


def _blocks(runs: Ints, begins: Ints) -> Ints:
    run, index = enumerate_items(-(-runs[:, COUNT.value] // BLOCK.value))
    blocks, skipped = runs[run], index * BLOCK.value
    chains = runs[begins][np.cumsum(begins)[run] - 1]
    blocks[:, TOKEN.value] += skipped
    blocks[:, POSITION.value] += skipped
    blocks[:, COUNT.value] -= skipped
    blocks[:, SOURCE.value] = chains[:, SOURCE.value]
    blocks[:, BEFORE.value] = blocks[:, TOKEN.value] - chains[:, TOKEN.value]
    return blocks
