"""From page numbers to byte ranges. A transfer costs by the block, so blocks are made large."""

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


class Block(NamedTuple):
    """Bytes to copy, by their offsets in the two pools."""

    source: int
    destination: int
    length: int


def page_blocks(
    layout: PageLayout, source: Sequence[int], destination: Sequence[int], layers: range
) -> list[Block]:
    """The fewest blocks that copy `layers` of each source page to its destination page."""
    blocks: list[Block] = []
    skip, length = layers.start * layout.layer_bytes, len(layers) * layout.layer_bytes
    if not length:
        return blocks
    for theirs, ours in zip(source, destination, strict=True):
        block = Block(theirs * layout.page_bytes + skip, ours * layout.page_bytes + skip, length)
        if blocks and _adjoins(blocks[-1], block):
            blocks[-1] = blocks[-1]._replace(length=blocks[-1].length + length)
        else:
            blocks.append(block)
    return blocks


def split_blocks(blocks: Sequence[Block], most_bytes: int) -> list[Block]:
    return [
        Block(source + start, destination + start, min(most_bytes, length - start))
        for source, destination, length in blocks
        for start in range(0, length, most_bytes)
    ]


def _adjoins(first: Block, second: Block) -> bool:
    return (
        first.source + first.length == second.source
        and first.destination + first.length == second.destination
    )
