"""Which steps a GPU replays from CUDA graphs, and the memory that this takes.

A worker, its estimate in the doctor and the planner all go by this.
"""

from common.distributed.layout import Layout
from common.step import BatchLimits

GRAPH_TOKENS = 2048
"""Beyond this many tokens, a dense model's kernels take longer than launching them one by one
does, and FlashInfer's attention is much faster than the one that a graph can hold."""
EXPERT_GRAPH_TOKENS = 12288
"""`GRAPH_TOKENS` for a model with small experts, which has more kernels and shorter ones."""
LATENT_GRAPH_TOKENS = 4096
"""The same for a model with experts and dense MLA, whose steps take much memory for each token."""
EXPERT_MULTIPLICATIONS = 7e11
"""A layer whose experts make more takes the GPU well over the 1.6 ms that launching it takes. Such
a step is faster outside graphs, where the last layer computes only the tokens to sample from."""
STEP_MARGIN = 1.15
"""Over the largest step's memory, for fragmentation."""


def most_graph_tokens(expert_weights: float, latent: bool = False, sparse: bool = False) -> int:
    """`expert_weights` are those that a rank multiplies a token by in one layer, or 0."""
    if sparse or not expert_weights:
        return GRAPH_TOKENS
    if latent:
        return LATENT_GRAPH_TOKENS
    tokens = int(EXPERT_MULTIPLICATIONS / expert_weights) // 512 * 512
    return max(GRAPH_TOKENS, min(tokens, EXPERT_GRAPH_TOKENS))


def sizes_up_to(most: int, least: int) -> list[int]:
    """The tokens of each graph. A step is padded to the next of them, and pays for the padding.

    They double up to 64, as `gemm`'s tiles do. Then there are four for each doubling, but they are
    128 apart at most, and 512 beyond `GRAPH_TOKENS`.
    """
    sizes, size = [], least
    while size < most:
        sizes.append(size)
        widest = 128 if size < GRAPH_TOKENS else 512
        size += size if size < 64 else min(widest, (1 << size.bit_length() - 1) // 4)
    return [*sizes, most]


def step_memory_factor(graph_tokens: int, limits: BatchLimits, layout: Layout) -> float:
    """What steps need, over the largest one's tensors. Graphs have copies of their own."""
    rows, chunk_tokens = limits.max_rows, limits.chunk_tokens
    if layout.dp_attention:
        return STEP_MARGIN + data_parallel_share(rows, chunk_tokens, layout)
    return STEP_MARGIN + min(1, graph_tokens / (rows + chunk_tokens))


def data_parallel_share(rows: int, chunk_tokens: int, layout: Layout) -> float:
    """The graphs' memory over the largest step's. Their experts take the rows of all ranks."""
    return max(1, rows * layout.dp_size / (rows + chunk_tokens))
