"""What decides between MLA's two forms on a GPU. The kernels and the planner both go by it.

The absorbed form attends to the cached latents themselves, and a CUDA graph can hold it. The
expanded form first makes each head's keys and values, and needs a graph in pieces or none.
"""

ABSORBED_TOKENS = 256
"""Steps of up to so many have no graph in pieces, since expanding saves little on them."""
PIECES_MULTIPLICATIONS = 3.75e10
"""What expanding must save a layer to be worth pieces: 0.1 ms on an H200. Pieces take the host
0.4 ms a layer, which is longer than a small model's short step takes the GPU."""
SLOWDOWN = 1.3
"""What a multiplication takes in the absorbed form, or to expand, against one in the expanded
form's attention."""
FULL_LOAD = 128 * 128
"""The queries times heads with which the expanded form keeps a whole GPU busy."""
