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
EXPERT_MULTIPLICATIONS = 7e11
"""A layer whose experts make more takes the GPU well over the 1.6 ms that launching it takes. Such
a step is faster outside graphs, where the last layer computes only the tokens to sample from."""
LATENT_GRAPH_TOKENS = 4096
"""The same for a model with experts and dense MLA, whose steps take much memory for each token."""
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


def step_memory_factor(graph_tokens: int, limits: BatchLimits, layout: Layout) -> float:
    """What steps need, over the largest one's tensors. Graphs have copies of their own."""
    most_tokens = limits.max_rows + limits.chunk_tokens
    if layout.dp_attention:  # There a graph's experts take the rows of all ranks.
        return STEP_MARGIN + max(1, limits.max_rows * layout.dp_size / most_tokens)
    return STEP_MARGIN + min(1, graph_tokens / most_tokens)
