"""Programmatic dependent launch: a kernel starts while the one before it is ending.

A decode step is hundreds of kernels of a few microseconds each, and memory would idle between
them. Instead each kernel lets the next start at once, and that one fetches its weights while it
waits for its inputs.

A program must call `await_previous` before it reads an activation or writes anything. At least one
program of every kernel must call it, since that orders the next kernel after all earlier ones.
"""

import torch
import triton
import triton.language as tl

SUPPORTED = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0)
"""Pass this as `launch_pdl`. Older GPUs run the same kernels one after the other."""
_SUPPORTED = tl.constexpr(SUPPORTED)


@triton.jit
def start_next() -> None:
    if _SUPPORTED:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def await_previous() -> None:
    if _SUPPORTED:
        tl.extra.cuda.gdc_wait()


@triton.jit
def prefetch(addresses: tl.tensor, BYTES: tl.constexpr) -> None:
    """Ask for so many bytes at each address to be brought into the L2 cache."""
    if _SUPPORTED:
        tl.inline_asm_elementwise(
            "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;",
            "=r,l,r",
            [addresses.to(tl.int64), tl.full(addresses.shape, BYTES, tl.int32)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def prefetch_line(addresses: tl.tensor) -> None:
    """The same for one line of the cache, at addresses of any alignment."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;",
        "=r,l",
        [addresses.to(tl.int64)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def arrives_last(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """True in the last of so many programs, which then sees what the others have stored."""
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel") == programs - 1
    if last:
        tl.store(counter, 0)
    return last
