"""What a model and its runner ask of the other ranks of their worker."""

from torch import Tensor


class Ranks:
    """A worker of one rank. Every rank of a larger one must make the same calls in turn."""

    rank = 0
    size = 1
    expert_groups = 1
    """Expert parallelism: the experts are divided among this many groups of neighbouring ranks."""
    dp_attention = False
    """Data-parallel attention: each rank has sequences of its own, and only experts are split."""
    capturable = True
    """Whether the calls may be part of a CUDA graph."""

    def all_reduce(self, x: Tensor) -> None:
        """Replace `x` with its sum over the ranks."""

    def broadcast(self, x: Tensor) -> None:
        """Replace `x` with the first rank's. Does nothing with `dp_attention`."""

    def all_reduce_min(self, value: int) -> int:
        return value

    def all_gather(self, x: Tensor) -> Tensor:
        """With `dp_attention`: the rows of all ranks, which may differ in number or be none."""
        return x

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """This rank's rows of the last `all_gather`, summed over the ranks."""
        return x


ALONE = Ranks()
