"""Derive the planner's shipped step costs from measured workloads, and check them on others.

    python scripts/fit_planner.py            # Compare the shipped costs with every figure.
    python scripts/fit_planner.py --write    # Fit them again first.

Each fitted figure decides one constant, which is adjusted until the simulated workload gives that
figure. The other constants are bytes over measured bandwidths. Held-out figures decide nothing.
`baton bench fit` is the better way on a GPU, since it times steps and not whole workloads.
"""

import argparse
from dataclasses import dataclass, field

import msgspec

from baton.tools.costs.ranks import RankLoad
from baton.tools.costs.shape import ExpertShape, MLAShape, Shape, SparseShape, StateShape
from baton.tools.costs.step import Costs, StepCost, load, save
from baton.tools.output import print_table
from baton.tools.plan.deployment import Deployment, FleetLayout
from baton.tools.plan.predict import USUAL_TARGETS, predict
from baton.tools.plan.scenario import WORKLOADS
from baton.tools.plan.settings import PlanSettings
from baton.tools.plan.shipped import FITS, GPUS, H100_8B, GpuType
from baton.tools.plan.traffic import Traffic, as_benched
from common.settings import GPU_DEFAULTS

EXPERTS_BANDWIDTH = 4100 / 4525
"""The share of an H200's ceiling at which further experts were read."""
ATTENTION_BANDWIDTH = 3023 / 3223
"""The share of an H100's at which decode attention read 128 rows of 640 tokens."""
BATCHED_SECONDS = 14.8e-6
"""What a layer's four matrices take longer for 16 tokens than for one."""
TOKENIZE_US = 2.1
"""On one core, of the tokenizer in the measurements, which has one word a token."""
ROUNDS, TOLERANCE = 6, 0.003

Figure = tuple[str, str]
"""A workload, and a key of `baton bench --json`."""
SINGLE = "single", "gap_p50_ms"
PREFILL = "prefill", "prompt_tokens_per_s"
LONG = "long", "first_token_p50_ms"
BATCH = "batch", "output_tokens_per_s"
MID = "mid", "output_tokens_per_s"
DECIDES = {
    SINGLE: ("fixed",),
    PREFILL: ("per_token", "per_routed_token"),
    LONG: ("per_prompt_context",),
    BATCH: ("per_decode",),
}


@dataclass(frozen=True)
class Measured:
    name: str
    title: str
    gpu: GpuType
    shape: Shape
    fitted: dict[Figure, float]
    held_out: dict[Figure, float] = field(default_factory=dict)
    kv_tokens: int = 100_000
    like: str | None = None
    """The fit that is scaled to this shape, for the constants that no figure decides."""


def changed(shape: Shape, **sizes: object) -> Shape:
    return msgspec.structs.replace(shape, **sizes)


DENSE = Shape(36, 4096, 12288, 32, 8, 128, 151_936)
MOE = Shape(16, 2048, 6144, 32, 4, 128, 151_936, experts=ExpertShape(16, 128, 8, 0, 768))
DEEPSEEK = changed(
    Shape(3, 7168, 18432, 128, 128, 192, 151_936, weight_bytes=1),
    experts=ExpertShape(2, 32, 8, 1, 2048),
    latent=MLAShape(1536, 512, 64, 128),
)
HYBRID = changed(
    Shape(20, 2048, 512, 16, 2, 256, 151_936),
    experts=ExpertShape(20, 64, 8, 1, 512),
    state=StateShape(15, 32, 16, 128, 128, 4),
)

# The planner takes a worker's CPU to keep up, so fit only figures from a host on which it did.
MEASURED = (
    Measured(
        "h200-qwen3-8b",
        "Qwen3-8B's shape in bfloat16",
        "H200",
        DENSE,
        {SINGLE: 3.975, PREFILL: 42_131, LONG: 1309, BATCH: 13_062},
        {
            ("mixed", "good_fraction"): 0.983,
            ("mixed", "first_token_p90_ms"): 235,
            ("mixed", "gap_p50_ms"): 8.07,
            ("mixed", "gap_p99_ms"): 41.5,
            ("mixed", "longest_pause_ms"): 43.4,
            ("chat", "output_tokens_per_s"): 4746,
            ("chat", "first_token_p50_ms"): 193,
            ("chat", "gap_p99_ms"): 41.3,
        },
        kv_tokens=400_000,
    ),
    Measured(
        "h200-qwen3-8b-fp8",
        "Qwen3-8B's shape in FP8",
        "H200",
        changed(DENSE, weight_bytes=1),
        {SINGLE: 2.568, PREFILL: 63_804, LONG: 1044, BATCH: 16_704},
        {MID: 3688},
    ),
    Measured(
        "h200-qwen3-moe-fp8",
        "16 layers of Qwen3-30B-A3B in FP8",
        "H200",
        changed(MOE, weight_bytes=1),
        {SINGLE: 0.786, PREFILL: 271_994, LONG: 356, BATCH: 30_366},
        {
            MID: 6272,
            ("chat", "output_tokens_per_s"): 14_024,
            ("chat", "first_token_p50_ms"): 103,
            ("chat", "gap_p99_ms"): 23.6,
        },
    ),
    Measured(
        "h200-deepseek-v3-fp8",
        "3 layers of DeepSeek-V3 in FP8",
        "H200",
        DEEPSEEK,
        {SINGLE: 1.236, PREFILL: 276_240, LONG: 307, BATCH: 46_191},
        {MID: 8359},
    ),
    Measured(
        "h200-deepseek-v32-fp8",
        "3 layers of DeepSeek-V3.2 in FP8",
        "H200",
        changed(DEEPSEEK, sparse=SparseShape(64, 128, 2048)),
        {LONG: 276},
        like="h200-deepseek-v3-fp8",
    ),
    Measured(
        "h200-qwen3.5-moe",
        "20 layers of Qwen3.5-35B-A3B in bfloat16",
        "H200",
        HYBRID,
        {SINGLE: 1.143, PREFILL: 159_113, BATCH: 19_694},
        kv_tokens=1_000_000,
        like="h200-qwen3-8b",
    ),
    Measured(
        "h100-qwen3-moe",
        "16 layers of Qwen3-30B-A3B in bfloat16",
        "H100",
        MOE,
        {SINGLE: 1.10, PREFILL: 206_000, BATCH: 15_417},
        kv_tokens=120_000,
        like="h200-qwen3-8b",
    ),
)


def deeper(name: str, layers: int, figures: dict[Figure, float]) -> Measured:
    """More layers of a fitted shape. Its costs are scaled from the fit, as those of a plan are."""
    base = next(each for each in MEASURED if each.name == name)
    assert base.shape.experts
    more = base.shape.experts.layers + layers - base.shape.layers
    experts = msgspec.structs.replace(base.shape.experts, layers=more)
    shape = changed(base.shape, layers=layers, experts=experts)
    title = f"{layers} {base.title.split(' ', 1)[1]}"
    return Measured(name, title, base.gpu, shape, {}, figures, kv_tokens=200_000)


DEEPER_FIGURES = (
    MID,
    *(("chat", key) for key in ("output_tokens_per_s", "first_token_p50_ms", "gap_p99_ms")),
    *(
        ("mixed", key)
        for key in ("good_fraction", "first_token_p90_ms", "gap_p50_ms", "gap_p99_ms")
    ),
)
DEEPER = tuple(
    deeper(name, layers, dict(zip(DEEPER_FIGURES, values, strict=True)))
    for name, layers, values in (
        ("h200-qwen3-moe-fp8", 48, (2218, 4792, 156, 40.8, 1.0, 118, 9.59, 41.0)),
        ("h200-deepseek-v3-fp8", 12, (2450, 5413, 158, 43.0, 0.983, 188, 7.69, 41.3)),
    )
)


def simulate(measured: Measured, costs: Costs, name: str) -> dict[str, float | None]:
    workload = WORKLOADS[name]
    load = {"rate": workload.rate, "concurrency": workload.concurrency}
    settings = PlanSettings("", 1, kv_tokens=measured.kv_tokens, tokenize_us=TOKENIZE_US, **load)
    deployment = Deployment(settings, measured.shape, costs, 40_960)
    requests = Traffic(as_benched(workload), 40_960, None).window(workload.requests)
    layout = FleetLayout(0, 1, GPU_DEFAULTS.chunk_tokens, GPU_DEFAULTS.itl_target_ms)
    targets = workload.targets or USUAL_TARGETS
    return predict(deployment, layout, requests, workload.concurrency, targets)


def first_guess(measured: Measured) -> Costs:
    gpu, rank = GPUS[measured.gpu], RankLoad(measured.shape)
    per_weight = measured.shape.weight_bytes / gpu.operations_per_s
    step = StepCost(
        fixed=15e-6 * measured.shape.layers,
        weights=0,
        per_token=per_weight * rank.common_weights,
        per_decode=5e-6,
        per_decode_context=0,
        per_prompt_context=2 * rank.attention_width / gpu.operations_per_s,
        per_routed_token=per_weight * rank.routed_weights,
    )
    if measured.like:
        step = load(FITS / f"{measured.like}.json").step_for(measured.shape)
    step = msgspec.structs.replace(
        step.shaped_for(rank),
        batched=BATCHED_SECONDS * measured.shape.layers,
        weights=rank.bytes_read / gpu.bytes_per_s,
        experts=rank.expert_bytes / gpu.bytes_per_s / EXPERTS_BANDWIDTH,
        per_decode_context=rank.context_bytes / gpu.bytes_per_s / ATTENTION_BANDWIDTH,
    )
    # A worker is taken to need as much besides its weights and pool as was measured on the H100.
    memory = load(H100_8B).memory + (gpu.memory_mib - GPUS["H100"].memory_mib) * 2**20
    return Costs(
        device=gpu.name,
        source=f"measured workloads of {measured.title}",
        shape=measured.shape,
        kv_tokens=int((memory - rank.bytes_taken()) / rank.kv_token_bytes),
        step=step,
        worst_error=0,
    )


def scaled(costs: Costs, figure: Figure, by: float) -> Costs:
    terms = {name: getattr(costs.step, name) * by for name in DECIDES[figure]}
    return msgspec.structs.replace(costs, step=msgspec.structs.replace(costs.step, **terms))


def fit(measured: Measured) -> Costs:
    """Newton's method on one constant after another. A time is almost linear in each."""

    def excess(costs: Costs, figure: Figure) -> float:
        ratio = (simulate(measured, costs, figure[0])[figure[1]] or 0) / measured.fitted[figure]
        return (1 / ratio if figure[1].endswith("_per_s") else ratio) - 1

    costs, slopes = first_guess(measured), {}
    for _ in range(ROUNDS):
        errors = []
        for figure in measured.fitted:
            errors.append(abs(error := excess(costs, figure)))
            if abs(error) > TOLERANCE:
                if figure not in slopes:
                    slopes[figure] = excess(scaled(costs, figure, 2), figure) - error
                by = max(0.1, 1 - error / slopes[figure])
                costs, slopes[figure] = scaled(costs, figure, by), slopes[figure] * by
        if max(errors) <= TOLERANCE:
            break
    worst = max(abs(excess(costs, figure)) for figure in measured.fitted)
    return msgspec.structs.replace(costs, worst_error=worst)


def compare(measured: Measured, figures: dict[Figure, float]) -> dict[Figure, tuple[float, float]]:
    """Each figure as measured and as simulated."""
    costs = load(FITS / f"{measured.name}.json")
    runs = {name: simulate(measured, costs, name) for name in {name for name, _ in figures}}
    return {(name, key): (value, runs[name][key] or 0) for (name, key), value in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="Fit them again first.")
    parser.add_argument("--only", nargs="+", choices=[each.name for each in MEASURED])
    flags = parser.parse_args()
    for measured in (m for m in MEASURED + DEEPER if not flags.only or m.name in flags.only):
        if flags.write and measured.fitted:
            save(fit(measured), FITS / f"{measured.name}.json")
        rows = [
            [" ".join(figure), use, float(real), simulated, f"{simulated / real - 1:+.1%}"]
            for use, figures in (("fitted", measured.fitted), ("held out", measured.held_out))
            for figure, (real, simulated) in compare(measured, figures).items()
        ]
        print_table(
            f"{measured.title}, {measured.gpu}", ["", "", "measured", "simulated", ""], rows
        )


if __name__ == "__main__":
    main()
