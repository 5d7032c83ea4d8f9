"""What a model and its runner ask of the other ranks of their worker."""

from torch import Tensor


class Ranks:
    """A worker of one rank. Every rank of a larger one must make the same calls in turn."""

    rank = 0
    size = 1
    expert_groups = 1
    """The experts are dealt out to so many groups of neighbouring ranks, which split each."""
    own_tokens = False
    """Data-parallel attention: each rank has sequences of its own, and only experts are split."""
    capturable = True
    """Whether the calls may be part of a CUDA graph."""

    def sum(self, x: Tensor) -> None:
        """Replace `x` with its sum over the ranks."""

    def share(self, x: Tensor) -> None:
        """Replace `x` with the first rank's. Does nothing with `own_tokens`."""

    def least(self, value: int) -> int:
        return value

    def gather(self, x: Tensor) -> Tensor:
        """With `own_tokens`: the rows of all ranks, which may differ in number or be none."""
        return x

    def scatter_sum(self, x: Tensor) -> Tensor:
        """This rank's rows of the last `gather`, summed over the ranks."""
        return x


ALONE = Ranks()
