"""The choice between MLA's two forms on a GPU. The kernels and the planner both go by it.

The absorbed form attends to the cached latents themselves, and a CUDA graph can hold it. The
expanded form first makes each head's keys and values, and needs a graph in pieces or none.
"""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import msgspec

ABSORBED_TOKENS = 256
"""Steps of up to so many have no graph in pieces, since expanding saves little on them."""
PIECES_MULTIPLICATIONS = 3.75e10
"""What expanding must save a layer to be worth pieces: 0.1 ms on an H200. Pieces take the host
0.4 ms a layer, which is longer than a small model's short step takes the GPU."""
SLOWDOWN = 1.3
"""What a multiplication takes in the absorbed form, or to expand, against one in the expanded
form's attention."""
TILE_TOKENS = 128
"""The queries of one head that FlashInfer gives to a multiprocessor, with all of their keys."""
FULL_LOAD = 128 * TILE_TOKENS
"""The queries times heads with which the expanded form keeps a whole GPU busy."""
LEAST_SCRATCH = 128 << 20
"""In values."""

Size = Annotated[int, msgspec.Meta(ge=1, le=2**31)]


class Expansion(NamedTuple):
    """Of the chunks from the `first` on, so many `heads` at a time."""

    first: int = 0
    heads: int = 0
    saved: float = 0.0
    """A layer's multiplications, against the absorbed form. 0 if that is better for all."""

    @property
    def worth_pieces(self) -> bool:
        return self.saved > PIECES_MULTIPLICATIONS


class MLAForms(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One rank's sizes."""

    heads: Size
    rank: Size
    rotated: Size
    expanded: Size
    """The values of a head's key and value together."""
    most_tokens: Size
    """In a step."""

    @property
    def scratch(self) -> int:
        """The values that expanding may use. The largest step takes as many in the absorbed form,
        so one warm-up measures both."""
        return max(LEAST_SCRATCH, self.most_tokens * self.heads * 2 * self.rank)

    @property
    def absorbed(self) -> float:
        """What a head pays for a pair of tokens in the absorbed form, against `expanded`."""
        return (2 * self.rank + self.rotated) * SLOWDOWN

    def choose(self, starts: Sequence[float], counts: Sequence[float]) -> Expansion:
        """The one that saves most. The end of a long prompt before a new one may stay absorbed."""
        best, to_expand = Expansion(), (self.expanded - self.rotated) * self.rank * SLOWDOWN
        seen = cached = longest = pairs = padded_pairs = 0.0
        for first in reversed(range(len(starts))):
            start, count = starts[first], counts[first]
            seen, cached, longest = seen + start + count, cached + start, max(longest, start)
            pairs += count * (start + (count + 1) / 2)
            padded_pairs += -count % TILE_TOKENS * start
            room = int(self.scratch // max(seen, 1)) - self.rank - self.rotated
            if room < self.expanded:
                break
            heads = min(self.heads, 1 << (room // self.expanded).bit_length() - 1)
            attended = max(pairs + padded_pairs, longest * FULL_LOAD / heads)
            # A chunk's own tokens cost as much to absorb as to expand.
            saved = pairs * self.absorbed - attended * self.expanded - cached * to_expand
            if saved * self.heads > best.saved:
                best = Expansion(first, heads, saved * self.heads)
        return best
