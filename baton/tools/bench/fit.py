"""`baton bench fit`: from a live worker's steps to the cost file that `baton plan` reads."""

import itertools
import math
import tempfile
from pathlib import Path

import msgspec
import uvloop

from baton.tools.bench import BenchError
from baton.tools.bench.client import Client
from baton.tools.bench.prompts import DEFAULT_MAX_TOKEN_ID, IdPrompts
from baton.tools.bench.runs import Endpoint
from baton.tools.bench.settings import FitSettings, positive_numbers
from baton.tools.bench.steps import Stepper
from baton.tools.bench.workers import Workers, listed_workers
from baton.tools.output import check_writable, note, print_table
from baton.tools.plan.costs import Costs, Observation, fit, save
from baton.tools.plan.shape import Shape, read_shape
from baton.tools.processes import allow_many_sockets
from common.wire.address import Address
from common.wire.info import ModelFiles, WorkerInfo
from common.wire.secret import Secret

TIMEOUT_SECONDS = 600
PROMPT_LOADS = ((3, 1), (6, 3))
"""How many prompts, and how many at once: steps that begin on an idle device, and a queue."""
SPARE_OUTPUT = 512
"""What a batch's first request may generate while the others arrive."""
RESERVED_TOKENS = 512
"""What admission keeps for each request by default, besides its output."""
POOR_FIT = 0.15

Measured = dict[str, Observation]
"""By description."""


def run_fit(settings: FitSettings) -> None:
    check_writable(settings.out)
    sizes = [
        sorted(set(positive_numbers(flag, text, int)))
        for flag, text in (
            ("--prompt-tokens", settings.prompt_tokens),
            ("--batch-sizes", settings.batch_sizes),
            ("--contexts", settings.contexts),
        )
    ]
    allow_many_sockets()
    measured, costs = uvloop.run(_measure(settings, *sizes))
    save(costs, settings.out)
    print_table(
        f"Steps on {costs.device}, with a KV pool of {costs.kv_tokens:,} tokens",
        ["", "measured, ms", "fitted, ms", "error"],
        (
            [name, seen.seconds * 1000, fitted * 1000, f"{fitted / seen.seconds - 1:+.1%}"]
            for name, seen in measured.items()
            for fitted in [costs.step.predict(seen)]
        ),
    )
    print(f"Wrote {settings.out}, for baton plan --costs")
    if costs.worst_error > POOR_FIT:
        note(
            f"warning: the fit misses a step by {costs.worst_error:.0%}, and a plan may be as far "
            "off. Does anything else use the device?"
        )


async def _measure(
    settings: FitSettings, lengths: list[int], batches: list[int], contexts: list[int]
) -> tuple[Measured, Costs]:
    secret, measured = Secret.load(settings.secret_file), Measured()

    def record(name: str, seen: Observation) -> None:
        measured[name] = seen
        note(f"{name}: {seen.seconds * 1000:.2f} ms a step")

    async with Client(settings.url, settings.api_key, TIMEOUT_SECONDS) as client:
        model = await client.first_model()
        worker = Workers([await _only_worker(settings, client)], secret)
        info, shape = _describe(worker)
        lengths, points = _fitting(info, lengths, batches, contexts, settings.steps)
        prompts = IdPrompts(min(DEFAULT_MAX_TOKEN_ID, info.vocab_size - 1))
        stepper = Stepper(Endpoint(client, model, prompts, None, None), worker)
        for tokens in lengths:
            await stepper.prompts(tokens, 1, 1)  # A warm-up.
            for count, at_once in PROMPT_LOADS:
                seen = await stepper.prompts(tokens, count, at_once)
                record(f"prompts of {tokens:,}, {at_once} at once", seen)
        chunk = max(seen.prompt_tokens for seen in measured.values())
        for rows, tokens in points:
            # The first request generates a token in each step of the others' prompts.
            output = settings.steps + SPARE_OUTPUT + math.ceil((rows - 1) * tokens / chunk)
            output = min(output, info.max_model_len - tokens, info.kv_tokens_total // rows - tokens)
            seen = await stepper.decodes(rows, tokens, settings.steps, output)
            record(f"decode, {rows} at once after {tokens:,}", seen)
    return measured, fit(
        list(measured.values()),
        shape=shape,
        kv_tokens=info.kv_tokens_total,
        device=settings.device_name,
        source=f"baton bench fit, on {model} in {info.compatibility.dtype}",
    )


async def _only_worker(settings: FitSettings, client: Client) -> Address:
    decodes = await listed_workers(client, "decode")
    if len(decodes) > 1 or await listed_workers(client, "prefill"):
        raise BenchError("a fit needs a cluster of one worker: start it with baton up --colocated")
    if settings.decode is not None:
        return Address.parse(settings.decode)
    if not decodes:
        raise BenchError(f"{settings.url} lists no worker within reach: give --decode host:port")
    return decodes[0]


def _describe(worker: Workers) -> tuple[WorkerInfo, Shape]:
    (address,) = worker.addresses
    try:
        info = msgspec.json.decode(worker.get(address, "/info").content, type=WorkerInfo)
        files = msgspec.msgpack.decode(worker.get(address, "/model").content, type=ModelFiles)
    except msgspec.DecodeError:
        raise BenchError(f"{address} is not a Baton worker: check --decode") from None
    if info.ranks > 1:
        raise BenchError("baton plan simulates workers of one GPU: fit a worker without --tp-size")
    served = info.compatibility
    width = 4 if served.dtype == "float32" else 2
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_bytes(files["config.json"])
        # In 16 bits the checkpoint decides, since it may be quantized already.
        weight_bytes = 4 if width == 4 else 1 if served.quantization == "fp8" else None
        return info, read_shape(
            Path(folder), weight_bytes, 1 if served.kv_dtype == "fp8" else width
        )


def _fitting(
    info: WorkerInfo, lengths: list[int], batches: list[int], contexts: list[int], steps: int
) -> tuple[list[int], list[tuple[int, int]]]:
    """The prompt lengths, and the pairs of rows and context, that this worker has room for."""
    longest, output = min(info.max_model_len, info.kv_tokens_total), steps + SPARE_OUTPUT
    kept = [tokens for tokens in lengths if tokens < longest]
    pairs = list(itertools.product(batches, contexts))
    points = [
        (rows, tokens)
        for rows, tokens in pairs
        if rows <= info.max_running_requests
        and tokens + output <= longest
        and rows * (tokens + output + RESERVED_TOKENS) <= info.kv_tokens_total
    ]
    limits = (
        f"a context of {info.max_model_len:,}, a KV pool of {info.kv_tokens_total:,} tokens "
        f"and {info.max_running_requests} requests at once"
    )
    if len(kept) < 2 or min(len({point[axis] for point in points}) for axis in (0, 1)) < 2:
        raise BenchError(
            "a fit needs two each of --prompt-tokens, --batch-sizes and --contexts "
            f"within the worker's limits: {limits}"
        )
    left_out = [f"prompts of {tokens:,}" for tokens in lengths if tokens not in kept]
    left_out += [f"{rows} x {tokens:,}" for rows, tokens in pairs if (rows, tokens) not in points]
    if left_out:
        note(f"Left out, with {limits}: {'; '.join(left_out)}")
    return kept, points
