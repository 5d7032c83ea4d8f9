"""From page numbers to byte ranges. Each block is a transfer of its own, so they are made large."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class PageLayout:
    """A page-major pool: each page holds its tokens' keys and values, layer after layer."""

    layers: int
    layer_bytes: int

    @property
    def page_bytes(self) -> int:
        return self.layers * self.layer_bytes


class ByteRange(NamedTuple):
    """Bytes to copy, by their offsets in the two pools."""

    source: int
    destination: int
    length: int


def page_blocks(
    layout: PageLayout, source: Sequence[int], destination: Sequence[int], layers: range
) -> list[ByteRange]:
    """The fewest blocks that copy `layers` of each source page to its destination page."""
    skip, length = layers.start * layout.layer_bytes, len(layers) * layout.layer_bytes
    if not length:
        return []
    size, following = layout.page_bytes, None
    runs: list[list[int]] = []
    for theirs, ours in zip(source, destination, strict=True):
        if length == size and (theirs, ours) == following:
            runs[-1][2] += size
        else:
            runs.append([theirs * size + skip, ours * size + skip, length])
        following = theirs + 1, ours + 1
    return [ByteRange(*run) for run in runs]


def split_blocks(blocks: Sequence[ByteRange], most_bytes: int) -> list[ByteRange]:
    return [
        ByteRange(source + start, destination + start, min(most_bytes, length - start))
        for source, destination, length in blocks
        for start in range(0, length, most_bytes)
    ]
