"""`baton bench`: runs workloads against an OpenAI-compatible server."""

import gc
import importlib.util
import time
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec
import uvloop
from tokenizers import Tokenizer

from baton.bench import BenchError
from baton.bench.answers import BadAnswer, read_answer
from baton.bench.client import Client, Exchange, completion_request
from baton.bench.figures import Figures, Result, summarize
from baton.bench.output import Progress, check_writable, note, print_table, write_json
from baton.bench.processes import allow_many_sockets
from baton.bench.prompts import DEFAULT_MAX_TOKEN_ID, IdPrompts, TextPrompts, load_tokenizer
from baton.bench.settings import LoadSettings
from baton.bench.workloads import Workload, plan

BUSY_CLIENT = 0.9
ROWS = (
    ("requests/s", "requests_per_s"),
    ("prompt tokens/s", "prompt_tokens_per_s"),
    ("output tokens/s", "output_tokens_per_s"),
    ("first token p50, ms", "first_token_p50_ms"),
    ("first token p99, ms", "first_token_p99_ms"),
    ("second token p50, ms", "second_token_p50_ms"),
    ("second token p99, ms", "second_token_p99_ms"),
    ("gap p50, ms", "gap_p50_ms"),
    ("gap p99, ms", "gap_p99_ms"),
    ("longest pause, ms", "longest_pause_ms"),
    ("goodput, requests/s", "goodput_per_s"),
    ("share within targets", "good_fraction"),
)


@dataclass(frozen=True)
class Generator:
    settings: LoadSettings
    client: Client
    model: str
    prompts: IdPrompts | TextPrompts
    tokenizer: Tokenizer | None
    schema: object

    async def measure(self, workload: Workload) -> Result:
        """The workload's runs, unless its warm-up fails."""
        label = f"{workload.name}, {workload.load}"
        _, errors = await self.run(workload.warm_up(), f"{label}, warm-up")
        result = Result(workload, errors=errors)
        for index in range(0 if errors else self.settings.runs):
            figures, errors = await self.run(workload, f"{label}, run {index + 1}")
            result.runs.append(figures)
            result.errors.update(errors)
        for reason, count in result.errors.most_common(5):
            note(f"{label}: {count} failed: {reason}")
        return result

    async def run(self, workload: Workload, label: str) -> tuple[Figures, Counter[str]]:
        prompts = (self.prompts.make(workload.input_tokens) for _ in range(workload.requests))
        exchanges = [
            Exchange(completion_request(self.model, prompt, workload.output_tokens, self.schema))
            for prompt in prompts
        ]
        progress = Progress(label, workload.requests)
        started, cpu_before = time.perf_counter(), time.thread_time()
        await self.client.drive(workload, exchanges, progress.advance)
        seconds, cpu = time.perf_counter() - started, time.thread_time() - cpu_before

        answers, errors = [], Counter[str]()
        for exchange in exchanges:
            try:
                answers.append(read_answer(exchange, workload.output_tokens, self.tokenizer))
            except BadAnswer as error:
                errors[str(error)] += 1
        if other := {answer.prompt_tokens for answer in answers} - {workload.input_tokens}:
            note(
                f"warning: the server counted {max(other)} tokens in a prompt of "
                f"{workload.input_tokens}: is --tokenizer the one that it serves?"
            )
        if seconds > 1 and cpu / seconds > BUSY_CLIENT:
            note("warning: this client used a whole core, so the server may be faster than shown")
        figures = summarize(answers, len(exchanges), seconds, self.settings)
        return figures | {"client_cpu": cpu / seconds}, errors


def run_load(settings: LoadSettings) -> None:
    workloads = plan(settings)
    _check(settings)
    allow_many_sockets()
    model, results = uvloop.run(_measure_all(settings, workloads))
    _print(settings, model, results)
    if settings.plot:
        from baton.bench.plot import draw

        draw(results, model, settings.plot)
    if failed := sum(result.errors.total() for result in results):
        refused = any(e.startswith(("HTTP 400", "HTTP 422")) for r in results for e in r.errors)
        hint = "; if the server takes no token ids, or not these, give --tokenizer"
        raise BenchError(
            f"{failed} of the requests failed, for the reasons above"
            + (hint if refused and not settings.tokenizer else "")
        )


def _check(settings: LoadSettings) -> None:
    check_writable(settings.json)
    check_writable(settings.plot)
    if settings.tokenizer and settings.max_token_id:
        raise BenchError("--max-token-id is for prompts of ids, and --tokenizer sends text")
    if settings.plot and settings.plot.suffix not in (".png", ".svg", ".pdf"):
        raise BenchError("--plot takes a file name that ends in .png, .svg or .pdf")
    if settings.plot and not importlib.util.find_spec("matplotlib"):
        raise BenchError("--plot needs matplotlib: pip install matplotlib")


def _read_schema(path: Path) -> object:
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict)
    except (OSError, ValueError) as error:
        raise BenchError(f"--json-schema takes a file with a JSON object ({error})") from None


async def _measure_all(
    settings: LoadSettings, workloads: list[Workload]
) -> tuple[str, list[Result]]:
    schema = _read_schema(settings.json_schema) if settings.json_schema else None
    tokenizer = load_tokenizer(settings.tokenizer) if settings.tokenizer else None
    max_token_id = settings.max_token_id or DEFAULT_MAX_TOKEN_ID
    prompts = TextPrompts(tokenizer) if tokenizer else IdPrompts(max_token_id)
    gc.freeze()  # A collection that walks every imported module would show as a pause.
    results = []
    async with Client(
        settings.url, settings.api_key, settings.timeout, settings.keep_alive
    ) as client:
        model = settings.model or await client.first_model()
        generator = Generator(settings, client, model, prompts, tokenizer, schema)
        for workload in workloads:
            results.append(await generator.measure(workload))
            # After each workload, so that an interrupted benchmark keeps what it has measured.
            write_json(settings.json, _report(settings, model, results))
    return model, results


def _report(settings: LoadSettings, model: str, results: list[Result]) -> dict[str, object]:
    return {
        "url": settings.url,
        "model": model,
        "keep_alive": settings.keep_alive,
        "json_schema": settings.json_schema and str(settings.json_schema),
        "ttft_target_ms": settings.ttft_target_ms,
        "gap_target_ms": settings.gap_target_ms,
        "results": [
            asdict(result.workload)
            | {"failed": result.errors.total(), "errors": result.errors}
            | {"median": result.medians(), "runs": result.runs}
            for result in results
        ],
    }


def _print(settings: LoadSettings, model: str, results: list[Result]) -> None:
    workloads = [result.workload for result in results]
    medians = [result.medians() for result in results]
    runs = f"median of {settings.runs} runs" if settings.runs > 1 else "one run"
    print_table(
        f"{model} at {settings.url}, {runs}\nTargets: first token in "
        f"{settings.ttft_target_ms:g} ms, mean gap of {settings.gap_target_ms:g} ms",
        ["", *(workload.name for workload in workloads)],
        [
            ["tokens in/out", *(f"{w.input_tokens}/{w.output_tokens}" for w in workloads)],
            ["load", *(workload.load for workload in workloads)],
            ["requests", *(workload.requests for workload in workloads)],
            ["failed", *(result.errors.total() for result in results)],
            *([label, *(median.get(name) for median in medians)] for label, name in ROWS),
        ],
    )
