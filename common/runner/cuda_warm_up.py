"""Made-up steps that have a GPU runner compile every kernel and take the most memory."""

from collections.abc import Iterable
from itertools import product

from common.graph_sizes import GRAPH_TOKENS
from common.kernels.cuda.linear import CudaKernels
from common.kernels.cuda.tiles import GEMM_TOKENS
from common.lora.kernels import LoraKernels
from common.runner.cuda import CudaRunner
from common.runner.media import run_largest_media
from common.runner.runner import Outcome
from common.sampling.state import LogitsState
from common.step import BatchLimits, Draft, Step
from common.wire.messages import MAX_TOP_LOGPROBS, Sampling

COSTLIEST = Sampling(
    temperature=1.0,
    top_p=0.9,
    top_k=8,
    min_p=0.1,
    logprobs=MAX_TOP_LOGPROBS,
    repetition_penalty=1.1,
    min_tokens=1,
)


def warm_up(runner: CudaRunner, limits: BatchLimits) -> None:
    """Run what the graphs do not hold: the last layer's kept rows, the logits and the sampling."""
    long_chunk = min(GRAPH_TOKENS + 1, limits.chunk_tokens, limits.max_model_len)
    sizes = 1, 2, *GEMM_TOKENS, *range(192, 513, 64), limits.max_rows  # Each of the head's tiles.
    counts = {min(rows, limits.max_rows) for rows in sizes}
    for rows, sampling in product(sorted(counts), (Sampling(), COSTLIEST)):
        _run(runner, rows, [], sampling)
        ones = min(rows, limits.chunk_tokens) - 1
        _run(runner, 0, [1] * ones + [min(long_chunk, limits.chunk_tokens - ones)], sampling)
    kernels = runner.model.kernels
    kernels = kernels.base if isinstance(kernels, LoraKernels) else kernels
    if isinstance(kernels, CudaKernels):
        longest = min(limits.chunk_tokens, limits.max_model_len)
        most = min(limits.chunk_tokens, longest * limits.max_rows)
        for tokens in kernels.warm_up_sizes(most):
            chunks = [min(longest, tokens - at) for at in range(0, tokens, longest)]
            with runner.without_graphs():  # As steps with pictures or for a hand-off may run.
                _run(runner, 0, chunks, Sampling())
    if runner.backend.pieces_above < runner.backend.whole_tokens:
        _warm_up_expansions(runner, limits)
    if runner.drafter:
        _warm_up_drafts(runner, limits)
    run_largest(runner, limits)


def _warm_up_expansions(runner: CudaRunner, limits: BatchLimits) -> None:
    """cuBLAS loads a kernel when a size first needs it, and MLA multiplies whole prefixes."""
    chunk = min(1024, limits.chunk_tokens)
    for at in range(20):
        if (start := round(512 * 1.25**at)) + chunk < limits.max_model_len:
            _run(runner, min(3 * at, limits.max_rows - 1), [chunk], Sampling(), start)


def _warm_up_drafts(runner: CudaRunner, limits: BatchLimits) -> None:
    for rows in {min(rows, limits.max_rows // 2) for rows in (1, 2, *GEMM_TOKENS)} - {0}:
        # Only the kernels matter here, so all drafts share the same rows.
        drafts = [Draft(row, rows, min(2, rows), 0) for row in range(rows)]
        _run(runner, 2 * rows, [], Sampling(), drafts=drafts)


def _run(
    runner: CudaRunner,
    decodes: int,
    chunks: list[int],
    sampling: Sampling,
    start: int = 0,
    drafts: Iterable[Draft] = (),
) -> None:
    """One step in which every page is page 0, so that it fits any pool."""
    step = Step(decodes=decodes, drafts=[*drafts])
    for row, count in enumerate([1] * decodes + chunks):
        step.tokens += [0] * count
        step.starts.append(start)
        step.counts.append(count)
        step.page_starts.append(len(step.pages))
        step.pages += [0] * -(-(start + count) // runner.cache.page_size)
        step.samples.append(row)
        step.samplings.append(sampling)
        if sampling.processes_logits:
            step.logits_states[row] = LogitsState(sampling, [0] * (start + count), [])
    step.improvise_groups(runner.cache.window_width)
    runner.cache.memory[0].zero_()
    outcomes: list[Outcome] = []
    runner.launch(step, outcomes.append)
    outcomes[-1]()
    if runner.lora:  # A step with adapters takes other kernels, and more memory.
        with runner.lora.forced():
            runner.launch(step, outcomes.append)
        outcomes[-1]()


def run_largest(runner: CudaRunner, limits: BatchLimits) -> None:
    """Steps with the most tokens and samples, of first chunks and of later ones."""
    longest = min(limits.chunk_tokens, limits.max_model_len - 1)
    long_rows = min(limits.max_rows, limits.chunk_tokens // longest + 1)
    others = limits.max_rows - long_rows
    left = limits.chunk_tokens
    chunks = [min(longest, left - at) for at in range(0, left, longest)][:long_rows]
    for start in 0, 1:
        _run(runner, others, chunks, COSTLIEST, start)
    run_largest_media(runner.model, runner.cache, limits, runner.launch)
    if runner.backend.name == "torch":  # It copies a row's whole cache for each layer.
        last = min(256, longest)
        _run(runner, 0, [last], COSTLIEST, limits.max_model_len - 1 - last)
