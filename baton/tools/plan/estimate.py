"""Arithmetic on the step costs alone. It picks the layouts to simulate, and a rate to start at."""

from dataclasses import dataclass
from functools import cache
from math import ceil, gcd
from statistics import fmean

from baton.tools.costs.ranks import ONE_GPU, check_division, describe
from baton.tools.plan.deployment import Deployment, WorkerModel
from baton.tools.plan.fleet import PlannedRequest
from baton.tools.plan.traffic import Traffic, cached_prefixes
from baton.tools.plan.trial import GOOD_PERCENT, PlanTargets
from common.distributed.layout import Layout
from common.wire.info import Role
from common.wire.messages import MAX_RANKS

SAMPLE = 2000
"""The requests that an estimate is based on."""
WINDOW_LIFETIMES = 4
MIN_WINDOW_SECONDS = 20.0
MIN_WINDOW, MAX_WINDOW = 300, 20_000
TP_SIZES = (1, 2, 4, 8, 16, 32)
QUEUEING = 3
"""Workers are preferred on which a prompt takes at most this part of the TTFT target."""


@dataclass(frozen=True)
class Demand:
    """What the traffic asks of workers whose ranks divide the model in one way."""

    worker: WorkerModel
    prefill: float
    """The GPU-seconds for a mean request's prompt, in full steps."""
    decode: float
    """Those for its answer, in batches as large as the targets allow."""
    idle_ttft: float
    """What `GOOD_PERCENT` of the requests would get with a worker to themselves."""
    idle_itl: float

    @property
    def ranks(self) -> Layout:
        return self.worker.ranks

    @property
    def both(self) -> float:
        return self.prefill + self.decode


def demand(worker: WorkerModel, requests: list[PlannedRequest], targets: PlanTargets) -> Demand:
    cost, ranks, flags = worker.step, worker.ranks, worker.deployment.settings
    starts = cached_prefixes(requests) if flags.prefix_cache else [0] * len(requests)
    prompts = [
        (request.prompt_tokens - start, cost.prompt_context(start, request.prompt_tokens - start))
        for request, start in zip(requests, starts, strict=True)
    ]
    tokens, pairs = map(fmean, zip(*prompts, strict=True))
    steps, gpus = tokens / flags.chunk_tokens, ranks.ranks / ranks.dp_size
    full_step = worker.loaded_seconds((0, 0, flags.chunk_tokens, pairs / steps))

    output = fmean(request.output_tokens for request in requests)
    length = fmean(r.output_tokens * _mean_length(r) for r in requests) / output
    rows, context = worker.rows_of(length), cost.decode_context([length])
    while (step := worker.loaded_seconds((rows, rows * context, 0, 0))) > targets.itl and rows > 1:
        rows = rows * 9 // 10

    def alone(count: int, pairs: float) -> float:
        chunks = ceil(count / flags.chunk_tokens)
        each = worker.seconds([(0, 0, count / chunks, pairs / chunks)])
        return each * (chunks + ranks.pp_size - 1) / ranks.pp_size

    intakes = (flags.intake_seconds(request.prompt_tokens) for request in requests)
    ttfts = [intake + alone(*prompt) for intake, prompt in zip(intakes, prompts, strict=True)]
    at = (len(requests) - 1) * GOOD_PERCENT // 100
    longer = sorted(_mean_length(r) if r.output_tokens > 1 else 0 for r in requests)[at]
    return Demand(
        worker,
        full_step * steps * gpus / ranks.pp_size,
        (output - 1) * step / rows * gpus,
        sorted(ttfts)[at],
        longer and worker.seconds([(1, cost.decode_context([longer]), 0, 0)]),
    )


def _mean_length(request: PlannedRequest) -> float:
    return request.prompt_tokens + request.output_tokens / 2


def window_for(rate: float, traffic: Traffic, targets: PlanTargets) -> int:
    """How many requests to judge, so that the warm-up lasts as long as a request may."""
    output = fmean(request.output_tokens for request in traffic.window(SAMPLE))
    seconds = max(MIN_WINDOW_SECONDS, WINDOW_LIFETIMES * (targets.ttft + output * targets.itl))
    return max(MIN_WINDOW, min(MAX_WINDOW, int(round(rate * seconds, -2))))


def candidates(deployment: Deployment, role: Role) -> list[WorkerModel]:
    """The workers that the flags allow this role, and that have room for the model."""
    flags, given = deployment.settings, deployment.settings.sizes_of(role)
    one_gpu = deployment.worker(ONE_GPU)
    small = one_gpu.load.bytes_stored <= deployment.costs.memory / 2
    if not given and (small or (flags.prefill and one_gpu.room)):
        return [one_gpu]
    allowed, problem = [], ""
    for ranks in _divisions(deployment, role):
        try:
            check_division(deployment.shape, ranks)
        except ValueError as error:
            problem = str(error)
        else:
            allowed.append(deployment.worker(ranks))
    if not allowed:
        if "tp_size" not in given:
            problem = f"no --tp-size of {', '.join(map(str, TP_SIZES))} suits the flags ({problem})"
        raise ValueError(problem)
    most = min(MAX_RANKS, flags.gpus or MAX_RANKS)
    if not (within := [worker for worker in allowed if worker.ranks.ranks <= most]):
        raise ValueError(
            f"a worker of {allowed[0].ranks.ranks} GPUs is more than the {most} that it can have: "
            "raise --gpus, or lower --tp-size or --pp-size"
        )
    if roomy := [worker for worker in within if worker.room >= flags.page_size]:
        return roomy
    lightest = min(within, key=lambda worker: worker.load.bytes_stored)
    if flags.kv_tokens:
        return [lightest]
    fits = lightest.load.bytes_stored < deployment.costs.memory
    raise ValueError(
        f"with {describe(lightest.ranks)}, {lightest.load.bytes_stored / 1e9:.1f} GB of weights on "
        f"each {deployment.costs.device} leave no room for a KV pool: raise --gpus, --tp-size or "
        f"--pp-size{', or lower --chunk-tokens' if fits and deployment.shape.experts else ''}"
    )


def _divisions(deployment: Deployment, role: Role) -> list[Layout]:
    given, experts = deployment.settings.sizes_of(role), deployment.shape.experts
    may_group = experts and not given.keys() & {"dp_size", "pp_size"}
    return [
        Layout(
            **{"tp_size": tp, "ep_size": gcd(tp, experts.routed if experts else 1)} | own | given
        )
        for tp in ([given["tp_size"]] if "tp_size" in given else TP_SIZES)
        for own in ([{}, {"dp_size": tp}] if may_group and tp > 1 else [{}])
    ]


class Estimate:
    """The candidates of each role that could meet the targets."""

    def __init__(
        self,
        workers: dict[Role, list[WorkerModel]],
        traffic: Traffic,
        targets: PlanTargets,
        strict: bool = True,
    ) -> None:
        """If `strict`, it refuses targets that too many requests would miss on idle GPUs."""
        sample, self._targets = traffic.window(SAMPLE), targets
        longest = max(request.prompt_tokens + request.output_tokens for request in sample)
        deployment = workers["decode"][0].deployment
        of = cache(lambda ranks: demand(deployment.worker(ranks), sample, targets))
        self.prefill, self.decode = (
            [of(each.ranks) for each in workers[role] if each.longest >= longest]
            for role in ("prefill", "decode")
        )
        if strict:
            _refuse("--ttft-ms", targets.ttft, [d.idle_ttft for d in self.prefill + self.decode])
            _refuse("--gap-ms", targets.itl, [each.idle_itl for each in self.decode])

    def colocated(self, gpus: int) -> list[Demand]:
        """The best without data-parallel attention, and the best with it.

        Only a run tells which is better, since a long prompt on one group delays all the others.
        """

        def merit(each: Demand) -> tuple[float, float]:
            return -self._slowness(each, each), self.colocated_rate(each, gpus)

        kinds = (
            [d for d in self.decode if d.ranks.ranks <= gpus and d.ranks.dp_attention == grouped]
            for grouped in (False, True)
        )
        return [max(kind, key=merit) for kind in kinds if kind]

    @staticmethod
    def colocated_rate(each: Demand, gpus: int) -> float:
        return (gpus - gpus % each.ranks.ranks) / each.both

    def split(self, gpus: int, least_prefill: int = 1) -> list[tuple[Demand, Demand]]:
        """Likewise the best pairs, with data-parallel attention in decode, in none, and in both."""

        def merit(pair: tuple[Demand, Demand]) -> tuple[float, float]:
            rates = (self.split_rate(*pair, *counts) for counts in splits(gpus, *pair))
            return -self._slowness(*pair), max(rates)

        pairs = [
            (prefill, decode)
            for prefill in self.prefill
            for decode in self.decode
            if least_prefill * prefill.ranks.ranks + decode.ranks.ranks <= gpus
        ]
        kinds = (
            [pair for pair in pairs if [each.ranks.dp_attention for each in pair] == grouped]
            for grouped in ([False, True], [False, False], [True, True])
        )
        return [max(kind, key=merit) for kind in kinds if kind] or pairs[:1]

    @staticmethod
    def split_rate(prefill: Demand, decode: Demand, prefills: int, decodes: int) -> float:
        return 1 / max(
            prefill.prefill / (prefills * prefill.ranks.ranks),
            decode.decode / (decodes * decode.ranks.ranks),
        )

    def gpu_seconds(self) -> float:
        """For one request, with the best workers for each phase."""
        prefill = min(each.prefill for each in self.prefill + self.decode)
        return prefill + min(each.decode for each in self.decode)

    def _slowness(self, prefill: Demand, decode: Demand) -> float:
        """Above 1 if these workers are too slow for the targets, however many there are."""
        targets = self._targets
        return max(1, QUEUEING * prefill.idle_ttft / targets.ttft, decode.idle_itl / targets.itl)


def splits(gpus: int, prefill: Demand, decode: Demand) -> list[tuple[int, int]]:
    """The numbers of workers of each role that leave no room for one more, by rising prefill."""
    sizes = prefill.ranks.ranks, decode.ranks.ranks
    by_decodes = {(gpus - n * sizes[0]) // sizes[1]: n for n in range(1, gpus // sizes[0] + 1)}
    return [(prefills, decodes) for decodes, prefills in by_decodes.items() if decodes]


def _refuse(flag: str, target: float, idle: list[float]) -> None:
    if (least := min(idle)) > target:
        raise ValueError(
            f"no fleet can meet {flag} {target * 1000:g}: even on idle GPUs, {GOOD_PERCENT}% of "
            f"these requests need a target of {least * 1000:,.1f} ms, or a larger --tp-size"
        )
