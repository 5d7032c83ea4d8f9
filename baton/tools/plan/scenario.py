"""From the flags to the deployment and the traffic that they describe."""

from dataclasses import dataclass, replace
from pathlib import Path

from baton.flags import flag_name
from baton.tools.costs import step as cost_files
from baton.tools.costs.ranks import RankLoad
from baton.tools.costs.shape import Shape, read_context, read_shape
from baton.tools.costs.step import Costs
from baton.tools.options import refuse_flags
from baton.tools.plan.deployment import Deployment, WorkerModel
from baton.tools.plan.estimate import MAX_WINDOW, MIN_WINDOW, Estimate, candidates
from baton.tools.plan.settings import PlanSettings
from baton.tools.plan.shipped import shipped_costs
from baton.tools.plan.traffic import Traffic, as_benched, poisson
from baton.tools.plan.trial import PlanTargets
from baton.tools.traces import TraceRequest, read_trace
from baton.tools.workloads import CUSTOM, NAMED, OTHERS, Workload
from common.loader.checkpoint import fetch, read_config
from common.loader.quant.registry import read_quantization
from common.settings import check_gpu_page_size
from common.wire.info import Role

MAX_PAGES = 1 << 30
"""The most KV pages in a simulated fleet. Each takes 8 bytes of this machine's memory."""
WORKLOADS = {workload.name: workload for workload in (*NAMED, *OTHERS) if workload.turns == 1}
CLOSED_LOOP_ROUNDS = 3
OPEN_LOOP_SECONDS = 60


@dataclass(frozen=True)
class Scenario:
    deployment: Deployment
    traffic: Traffic
    workload: Workload
    """Its `requests` and `targets` are those of a prediction."""
    targets: PlanTargets
    estimate: Estimate
    caveats: list[str]


def read_scenario(settings: PlanSettings) -> Scenario:
    caveats: list[str] = []
    given = cost_files.load(settings.costs) if settings.costs else None
    trace = _trace(settings, _workload(settings))
    folder = fetch(settings.model, settings.revision, weights=False)
    scenario = make_scenario(_deployment(settings, given, folder, caveats), trace)
    return replace(scenario, caveats=caveats + scenario.caveats)


def make_scenario(deployment: Deployment, trace: list[TraceRequest]) -> Scenario:
    settings, caveats = deployment.settings, list[str]()
    workers: dict[Role, list[WorkerModel]] = {"decode": candidates(deployment, "decode")}
    workers["prefill"] = candidates(deployment, "prefill")
    _check_pools(settings, workers["prefill"] + workers["decode"], caveats)
    longest = min(max(worker.longest for worker in each) for each in workers.values())
    traffic = Traffic(trace, longest, settings.max_tokens)
    if traffic.left_out:
        flag = "--max-model-len" if longest == deployment.max_model_len else "--kv-tokens"
        caveats.append(
            f"{traffic.left_out:,} of the trace's {len(trace):,} requests are left out: they are "
            f"longer than {longest:,} tokens ({flag})."
        )
    targets = PlanTargets(
        settings.judged_ttft_ms / 1000, settings.gap_ms / 1000, settings.gap_percentile
    )
    estimate = Estimate(workers, traffic, targets, strict=not settings.predicts)
    return Scenario(deployment, traffic, _workload(settings), targets, estimate, caveats)


def _workload(settings: PlanSettings) -> Workload:
    if settings.workload is not None and settings.workload not in WORKLOADS:
        raise ValueError(
            f"there is no workload {settings.workload!r}: choose from {', '.join(WORKLOADS)}"
        )
    if not (named := WORKLOADS.get(settings.workload or "")):
        usual = CLOSED_LOOP_ROUNDS * (settings.concurrency or 1)
        if settings.gpus and settings.rate:
            usual = min(MAX_WINDOW, max(MIN_WINDOW, round(settings.rate * OPEN_LOOP_SECONDS)))
        named = replace(CUSTOM, requests=usual)
    if named.targets and settings.predicts:
        refuse_flags(settings, ("ttft_ms", "gap_ms"), f"on {named.name}, which has its own targets")
    return replace(
        named,
        input_tokens=settings.input_tokens or named.input_tokens,
        mix=() if settings.input_tokens else named.mix,
        output_tokens=settings.output_tokens or named.output_tokens,
        requests=settings.requests or max(named.requests, settings.concurrency or 1),
        rate=settings.rate,
    )


def _trace(settings: PlanSettings, workload: Workload) -> list[TraceRequest]:
    if settings.trace:
        return read_trace(settings.trace, settings.trace_time_unit, settings.trace_block_tokens)
    return as_benched(workload) if settings.predicts else poisson(workload)


def _deployment(
    settings: PlanSettings, given: Costs | None, folder: Path, caveats: list[str]
) -> Deployment:
    quantized = bool(read_quantization(read_config(folder)))
    weight_bytes, kv_bytes = (given.shape.weight_bytes, given.shape.kv_bytes) if given else (2, 2)
    # Workers are taken to run in the precision that was measured, if the checkpoint allows.
    assumed = {"quantization": weight_bytes == 1 and not quantized, "kv_dtype": kv_bytes == 1}
    for name, needed in assumed.items():
        if needed and getattr(settings, name) != "fp8":
            caveats.append(
                f"As in the step costs, workers are taken to have {flag_name(name)} fp8."
            )
            settings = replace(settings, **{name: "fp8"})  # type: ignore[arg-type]
    shape = read_shape(
        folder,
        1 if quantized or settings.quantization == "fp8" else weight_bytes,
        1 if settings.kv_dtype == "fp8" else kv_bytes,
    )
    if not shape.experts:
        refuse_flags(settings, ("expert_imbalance",), "on a model without experts")
    costs, context = given or shipped_costs(shape, settings.gpu_type), read_context(folder)
    caveats += _caveats_of(shape, costs)
    if settings.max_model_len and settings.max_model_len > context:
        caveats.append(
            f"Workers refuse this --max-model-len unless the model's context of {context:,} tokens "
            "is extended, as with --hf-overrides."
        )
    return Deployment(settings, shape, costs, settings.max_model_len or context)


def _caveats_of(shape: Shape, costs: Costs) -> list[str]:
    caveats = []
    if shape != costs.shape:
        ratio = RankLoad(shape).layer_weights / RankLoad(costs.shape).layer_weights
        caveats.append(
            f"The step costs were fitted on another shape or precision, and are scaled to this "
            f"one, which has {ratio:.2g} times the weights for each token. `baton bench fit` "
            "measures its own."
        )
    if shape.experts:
        caveats.append("Experts are taken to be equally popular, so a step reads the most of them.")
    return caveats


def _check_pools(settings: PlanSettings, workers: list[WorkerModel], caveats: list[str]) -> None:
    size = settings.page_size
    if (tokens := min(settings.kv_tokens or worker.room for worker in workers)) < size:
        raise ValueError(
            f"a pool of {tokens:,} tokens is less than one page of {size:,}: "
            "lower --page-size, or raise --kv-tokens"
        )
    if not settings.costs:  # A user's own may be from a CPU.
        check_gpu_page_size(size)
    if (settings.host_cache_gb or settings.kv_store_gb) and not all(w.host_pages for w in workers):
        raise ValueError("the host cache is less than one page: raise --host-cache-gb")
    pages = max(
        (each.kv_tokens // size + each.host_pages)
        * ((settings.gpus or each.ranks.ranks) // each.ranks.attention_size)
        for each in workers
    )
    if pages > MAX_PAGES:
        raise ValueError(
            f"the fleet's {pages:,} pages are too many to simulate: "
            "lower --kv-tokens or --host-cache-gb, or raise --page-size"
        )
    if (settings.kv_tokens or 0) > (room := min(worker.room for worker in workers)):
        caveats.append(f"A worker's memory holds only {room:,} KV tokens.")
