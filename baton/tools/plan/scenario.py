"""From the flags to the deployment and the traffic that they describe."""

from dataclasses import dataclass
from pathlib import Path

from baton.tools.plan import costs as cost_files
from baton.tools.plan.costs import Costs
from baton.tools.plan.fleet import Deployment
from baton.tools.plan.settings import PlanSettings
from baton.tools.plan.shape import Shape, read_context, read_shape
from baton.tools.plan.traffic import Traffic, poisson
from baton.tools.plan.trial import PlanTargets
from baton.tools.traces import read_trace
from baton.tools.workloads import NAMED, Workload
from common.loader.checkpoint import fetch, read_config
from common.loader.quant.registry import read_quantization

MAX_PAGES = 1 << 30
"""The most KV pages in a simulated fleet. Each takes 8 bytes of this machine's memory."""


@dataclass(frozen=True)
class Scenario:
    costs: Costs
    deployment: Deployment
    traffic: Traffic
    workload: Workload | None
    """The --workload, if one was named."""
    targets: PlanTargets
    caveats: list[str]


def read_scenario(settings: PlanSettings) -> Scenario:
    costs, workload = cost_files.load(settings.costs or cost_files.SHIPPED), _named(settings)
    if settings.trace:
        trace = read_trace(settings.trace, settings.trace_time_unit, settings.trace_block_tokens)
    else:
        named = (workload.input_tokens, workload.output_tokens) if workload else (0, 0)
        trace = poisson(settings.input_tokens or named[0], settings.output_tokens or named[1])
    caveats: list[str] = []
    folder = fetch(settings.model, settings.revision, weights=False)
    deployment = _deployment(settings, costs, folder, caveats)
    longest = min(deployment.max_model_len, deployment.kv_tokens)
    traffic = Traffic(trace, longest, settings.max_tokens)
    if traffic.left_out:
        flag = "--max-model-len" if longest == deployment.max_model_len else "--kv-tokens"
        caveats.append(
            f"{traffic.left_out:,} of the trace's {len(trace):,} requests are left out: they are "
            f"longer than {longest:,} tokens ({flag})."
        )
    targets = PlanTargets(settings.ttft_ms / 1000, settings.gap_ms / 1000, settings.gap_percentile)
    return Scenario(costs, deployment, traffic, workload, targets, caveats)


def _named(settings: PlanSettings) -> Workload | None:
    known = {workload.name: workload for workload in NAMED}
    if settings.workload is not None and settings.workload not in known:
        raise ValueError(
            f"there is no workload {settings.workload!r}: choose from {', '.join(known)}"
        )
    return known.get(settings.workload or "")


def _deployment(
    settings: PlanSettings, costs: Costs, folder: Path, caveats: list[str]
) -> Deployment:
    shape, context = _shape(folder, costs.shape, caveats), read_context(folder)
    if shape != costs.shape:
        ratio = shape.layer_weights / costs.shape.layer_weights
        caveats.append(
            f"The step costs were fitted on another shape or precision, and are scaled to this "
            f"one, which has {ratio:.2g} times the weights for each token. `baton bench fit` "
            "measures its own."
        )
    if shape.experts:
        caveats.append("Experts are taken to be equally popular, so a step reads the most of them.")
    if settings.max_model_len and settings.max_model_len > context:
        caveats.append(f"Workers would need the model's context extended beyond {context:,}.")
    step, pool = costs.step_for(shape), _pool(settings, costs, shape, caveats)
    return Deployment(settings, shape, step, pool, settings.max_model_len or context)


def _shape(folder: Path, fitted: Shape, caveats: list[str]) -> Shape:
    """Workers are taken to run in the precision that was measured, if the checkpoint allows."""
    quantized = read_quantization(read_config(folder))
    assumed = {
        "--quantization fp8": fitted.weight_bytes == 1 and not quantized,
        "--kv-dtype fp8": fitted.kv_bytes == 1,
    }
    if flags := [flag for flag, needed in assumed.items() if needed]:
        caveats.append(f"As in the step costs, workers are taken to have {' '.join(flags)}.")
    return read_shape(folder, 1 if quantized else fitted.weight_bytes, fitted.kv_bytes)


def _pool(settings: PlanSettings, costs: Costs, shape: Shape, caveats: list[str]) -> int:
    room, size = costs.kv_tokens_for(shape), settings.page_size
    if settings.kv_tokens is None and not room:
        raise ValueError(
            f"{shape.bytes_stored / 1e9:.1f} GB of weights leave no room for a KV pool in the "
            f"memory that was measured on {costs.device}, and only workers of one GPU are simulated"
        )
    tokens = settings.kv_tokens or room
    if tokens < size:
        raise ValueError(
            f"a pool of {tokens:,} tokens is less than one page of {size:,}: "
            "lower --page-size, or raise --kv-tokens"
        )
    if (pages := tokens // size * settings.gpus) > MAX_PAGES:
        raise ValueError(
            f"the fleet's {pages:,} pages are too many to simulate: "
            "lower --kv-tokens, or raise --page-size"
        )
    if tokens > room:
        caveats.append(f"The memory that was measured holds only {room:,} KV tokens.")
    return tokens // size * size
