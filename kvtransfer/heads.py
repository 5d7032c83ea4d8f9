"""Which ranks of a prefill worker hold the KV heads that a decode rank needs."""

from typing import NamedTuple


class HeadSource(NamedTuple):
    rank: int
    heads: int
    """How many that rank holds."""
    theirs: slice
    """Those that are needed, counted among that rank's."""
    ours: slice
    """The same, counted among the reader's."""


def held_heads(heads: int, rank: int, size: int) -> range:
    """Of the `heads` of a whole page. With more ranks than heads, neighbours hold the same one."""
    first = rank * heads // size
    return range(first, first + max(1, heads // size))


def sources(heads: int, wanted: range, size: int, turn: int) -> list[HeadSource]:
    """Among `size` ranks. `turn` chooses between those that hold the same head."""
    if heads % size and size % heads:
        raise ValueError(f"{size} ranks cannot hold {heads} KV heads")
    each, replicas = max(1, heads // size), max(1, size // heads)
    found = []
    for part in range(wanted.start // each, -(-wanted.stop // each)):
        first = part * each
        start, stop = max(first, wanted.start), min(first + each, wanted.stop)
        theirs = slice(start - first, stop - first)
        ours = slice(start - wanted.start, stop - wanted.start)
        found.append(HeadSource(part * replicas + turn % replicas, each, theirs, ours))
    return found
