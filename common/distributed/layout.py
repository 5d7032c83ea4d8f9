"""How a worker divides its model among its ranks. Needs no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """The flags of the same names, as `rank` sees them.

    Each pipeline stage is `tp_size` neighbouring ranks. Within a stage, neighbours form `dp_size`
    groups that each divide attention, and `ep_size` groups that each hold some of the experts.
    """

    tp_size: int = 1
    ep_size: int = 1
    dp_size: int = 1
    pp_size: int = 1
    redundant_experts: int = 0
    rebalance_steps: int = 0
    rank: int = 0

    @property
    def ranks(self) -> int:
        return self.tp_size * self.pp_size

    @property
    def dp_attention(self) -> bool:
        return self.dp_size > 1

    @property
    def attention_size(self) -> int:
        """The ranks that divide one sequence's heads, dense layers and KV cache."""
        return self.tp_size // self.dp_size

    @property
    def dp_rank(self) -> int:
        return self.rank % self.tp_size // self.attention_size

    @property
    def engine_ranks(self) -> range:
        """Those that have an engine: the first of each data-parallel group."""
        return range(0, self.tp_size, self.attention_size)

    @property
    def expert_tp_size(self) -> int:
        """The ranks that divide one expert's features."""
        return self.tp_size // self.ep_size

    @property
    def ep_rank(self) -> int:
        return self.rank % self.tp_size // self.expert_tp_size

    @property
    def stage(self) -> int:
        """The first rank is in the last stage, since it has the engine and so must sample."""
        return self.pp_size - 1 - self.rank // self.tp_size

    @property
    def is_last_stage(self) -> bool:
        return self.rank < self.tp_size

    def layers(self, total: int) -> range:
        """Those of this rank's stage. The last one, which also samples, has the fewest."""
        first, end = (-(-total * stage // self.pp_size) for stage in (self.stage, self.stage + 1))
        return range(first, end)

    @property
    def stage_pairs(self) -> tuple[range, range]:
        """This rank and its like in the stage before, and in the next. Either may be empty."""
        rank, apart = self.rank, self.tp_size
        before = range(rank, rank + apart + 1, apart) if self.stage else range(0)
        return before, range(0) if self.is_last_stage else range(rank - apart, rank + 1, apart)

    def neighbours(self, size: int) -> range:
        """This rank's group, if the ranks are divided into groups of `size`."""
        first = self.rank - self.rank % size
        return range(first, first + size)

    @property
    def communicators(self) -> list[range]:
        """The sets of ranks that this one computes with, in an order in which all can connect."""
        groups = map(self.neighbours, (self.ranks, self.tp_size, self.attention_size))
        return [
            members for members in dict.fromkeys([*groups, *self.stage_pairs]) if len(members) > 1
        ]


def experts_buffer_bytes(
    layout: Layout, rows: int, chunk_tokens: int, hidden: int, expert_size: int, choices: int
) -> int:
    """An upper bound on what a layer of experts allocates on a GPU, in the largest step.

    `rows` is --max-running-requests, and `choices` counts a token's routed and shared experts.
    """
    tokens, inner = rows + chunk_tokens, expert_size // layout.expert_tp_size
    # For each token and choice: its input in FP8, sorted by expert, and both layers' outputs.
    computing = tokens * choices * (hidden + 2 * inner + 2 * hidden)
    if not layout.dp_attention:
        return computing
    # A row is held when packed, sent, received, unpacked, computed, returned and summed in float32.
    travelling = tokens * 2 * hidden * 10
    return computing + travelling
