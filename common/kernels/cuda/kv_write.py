"""One kernel for all that comes between the QKV projection and attention."""

import triton
import triton.language as tl
from torch import Tensor

from common.kernels.cuda.pdl import SUPPORTED, await_previous, start_next
from common.kernels.interface import FP8_MAX, FULL, KVCache, Norm, View

_FP8_MAX = tl.constexpr(FP8_MAX)


def rotate_and_cache(
    cache: KVCache,
    layer: int,
    qkv: Tensor,
    qk_norms: tuple[Norm, Norm] | None,
    positions: Tensor,
    pages: Tensor,
    view: View = FULL,
    blank: Tensor | None = None,
) -> None:
    """Normalize and rotate queries and keys in place, and write keys and values to `pages`.

    Both index tensors are by token. A token whose page is negative is padding, and gets zeros
    in `blank`, which is [tokens, query heads, dim].
    The queries take on the view's scale, so that attention can always use the usual one.
    """
    norms = (qk_norms[0].weight, qk_norms[1].weight, qk_norms[0].eps) if qk_norms else (None,) * 3
    group, rope = cache.group, cache.rope_of(view)
    boost = None if view.scale is None else view.scale * cache.head_dim**0.5
    _rotate_and_cache[(len(qkv) * cache.kv_heads,)](
        *(qkv, *norms, rope, positions, pages, cache.pool, blank, layer, cache.pool.shape[1]),
        *(cache.page_size, cache.kv_heads, group, triton.next_power_of_2(group), cache.head_dim),
        boost,
        num_warps=1,
        launch_pdl=SUPPORTED,
    )


@triton.jit(do_not_specialize=["layer"])
def _rotate_and_cache(
    qkv: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    eps: tl.tensor,
    rope: tl.tensor,
    positions: tl.tensor,
    pages: tl.tensor,
    pool: tl.tensor,
    blank: tl.tensor,
    layer: tl.tensor,
    LAYERS: tl.constexpr,
    PAGE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    BOOST: tl.constexpr,
) -> None:
    """A program takes one token's key and value of one head, and the queries that share them."""
    start_next()
    token, head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    position, page = tl.load(positions + token), tl.load(pages + token)
    HALF: tl.constexpr = DIM // 2
    half, members = tl.arange(0, HALF)[None, :], tl.arange(0, GROUP_BLOCK)[:, None]
    if rope is not None:
        cos = tl.load(rope + position * DIM + half)
        sin = tl.load(rope + position * DIM + HALF + half)
    else:
        cos, sin = tl.full([1, HALF], 1.0, tl.float32), tl.zeros([1, HALF], tl.float32)
    row = qkv + token.to(tl.int64) * (GROUP + 2) * KV_HEADS * DIM + half
    queries, present = row + (head * GROUP + members) * DIM, members < GROUP
    key = row + (GROUP * KV_HEADS + head) * DIM
    await_previous()

    q_low, q_high = tl.load(queries, present, 0.0), tl.load(queries + HALF, present, 0.0)
    k_low, k_high = tl.load(key), tl.load(key + HALF)
    v_low, v_high = tl.load(key + KV_HEADS * DIM), tl.load(key + KV_HEADS * DIM + HALF)
    q_low, q_high = _rotate(q_low, q_high, query_gain, eps, cos, sin, HALF)
    k_low, k_high = _rotate(k_low, k_high, key_gain, eps, cos, sin, HALF)
    if BOOST is not None:
        q_low, q_high = q_low * BOOST, q_high * BOOST
    tl.store(queries, q_low, present)
    tl.store(queries + HALF, q_high, present)
    tl.store(key, k_low)
    tl.store(key + HALF, k_high)
    if page >= 0:
        slot = (page.to(tl.int64) * LAYERS + layer) * 2 * PAGE + position % PAGE
        cached = pool + (slot * KV_HEADS + head) * DIM + half
        _cache(cached, k_low)
        _cache(cached + HALF, k_high)
        _cache(cached + PAGE * KV_HEADS * DIM, v_low)
        _cache(cached + PAGE * KV_HEADS * DIM + HALF, v_high)
    elif blank is not None:
        zeros = blank + (tl.program_id(0).to(tl.int64) * GROUP + members) * DIM + half
        tl.store(zeros, 0.0, present)
        tl.store(zeros + HALF, 0.0, present)


@triton.jit
def _rotate(
    low: tl.tensor,
    high: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HALF: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    low, high = low.to(tl.float32), high.to(tl.float32)
    if gain is not None:
        gains = gain + tl.arange(0, HALF)[None, :]
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]
        low *= scale * tl.load(gains).to(tl.float32)
        high *= scale * tl.load(gains + HALF).to(tl.float32)
    return low * cos - high * sin, high * cos + low * sin


@triton.jit
def _cache(places: tl.tensor, values: tl.tensor) -> None:
    if places.dtype.element_ty == tl.float8e4nv:
        values = tl.clamp(values.to(tl.float32), -_FP8_MAX, _FP8_MAX, tl.PropagateNan.ALL)
    tl.store(places, values.to(places.dtype.element_ty))
