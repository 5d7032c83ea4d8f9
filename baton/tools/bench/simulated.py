"""Both ends of `baton bench router`: stand-in workers, and clients that only count tokens."""

import asyncio
import ctypes
import json
import multiprocessing
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.sharedctypes import RawArray, RawValue
from typing import cast

import uvloop
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from baton.sim.stand_in import OpenJob, StandInServer, stand_in_info
from baton.tools.bench.client import completion_request
from baton.tools.processes import child
from common.wire.address import Address
from common.wire.info import ModelFiles, Role
from common.wire.messages import Generate, Job, Prefill
from common.wire.secret import Secret

MODEL_NAME = "simulated"
ENDLESS_TOKENS = 1 << 23
ID_BASE = 256
MARK = "Z"
"""Each generated token has this letter once, and nothing else in a completion's stream has it."""
STEPS_AHEAD = 2
"""One step for the router to work on and one waiting: it is never idle, and no backlog grows."""


def tiny_tokenizer() -> Tokenizer:
    vocabulary = {"<s>": 0, "</s>": 1} | {f"▁{MARK}{i}": i for i in range(2, 4096)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="</s>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return tokenizer


@dataclass(frozen=True)
class SimulatedModel:
    files: ModelFiles
    vocab_size: int
    outputs: list[int]
    """Every sequence generates these tokens, over and over."""

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "SimulatedModel":
        size = tokenizer.get_vocab_size()
        marked = [token for text, token in tokenizer.get_vocab().items() if MARK in text]
        texts = tokenizer.decode_batch([[token] for token in marked])
        outputs = [
            token
            for token, text in zip(marked, texts, strict=True)
            if text.isascii() and text.strip().isalnum() and text.count(MARK) == 1
        ]
        if not outputs:
            raise ValueError(
                f"clients count tokens by the letter {MARK}, which this vocabulary lacks: "
                "give another --tokenizer, or none"
            )
        configuration = {"tokenizer_class": "PreTrainedTokenizerFast"}
        files = {
            "config.json": json.dumps({"model_type": "llama", "vocab_size": size}).encode(),
            "tokenizer.json": tokenizer.to_str().encode(),
            "tokenizer_config.json": json.dumps(configuration).encode(),
        }
        return cls(files, size, sorted(outputs))


class SharedCounters:
    """Shared memory, in which the clients count each stream's tokens.

    The protocol has no back-pressure, since no real worker outruns a router. Stand-ins do, so with
    a step time of 0 they wait until the clients have received what was sent.
    """

    def __init__(self, streams: int, step_seconds: float) -> None:
        self.step_seconds = RawValue(ctypes.c_double, step_seconds)
        self.tokens_received = RawArray(ctypes.c_int64, streams)
        self.tokens_merged = RawArray(ctypes.c_int64, streams)
        """The tokens that came in the same event as the one before."""


def numbered_prompt(stream: int) -> list[int]:
    """Tells a worker which stream's counter to watch, in ids that every vocabulary has."""
    return list(divmod(stream, ID_BASE))


@dataclass(slots=True)
class _NumberedJob(OpenJob):
    stream: int
    """Worked out once, since `_delivered` reads it for every job a thousand times a second."""


class _PacedServer(StandInServer):
    def run(self, counters: SharedCounters) -> None:
        due = time.monotonic()
        while True:
            self.poll(1 if any(self.routers.values()) else None)
            if (now := time.monotonic()) < due:
                continue
            step_seconds = counters.step_seconds.value
            due = max(due, now - step_seconds / 2) + step_seconds
            for router, jobs in self.routers.items():
                if jobs and (step_seconds or _delivered(jobs, counters)):
                    self.send(router, self.step(router, list(jobs)))

    def start(self, router: bytes, job: Job, order: Prefill | Generate) -> None:
        stream = job.prompt[0] * ID_BASE + job.prompt[-1]
        self.routers[router].setdefault(job.attempt, _NumberedJob(job, len(job.output), stream))
        if isinstance(order, Prefill):
            self.send(router, self.step(router, [job.attempt]))


def _delivered(jobs: dict[int, OpenJob], counters: SharedCounters) -> bool:
    received = counters.tokens_received
    numbered = cast(Iterable[_NumberedJob], jobs.values())
    in_flight = sum(each.position - received[each.stream] for each in numbered)
    return in_flight <= (STEPS_AHEAD - 1) * len(jobs)


def _serve(role: Role, model: SimulatedModel, counters: SharedCounters, parent: Connection) -> None:
    info = stand_in_info(role, MODEL_NAME, 64, vocab_size=model.vocab_size)
    worker = _PacedServer(info, model.files, Address("127.0.0.1", 0), Secret.load(None))
    worker.script = model.outputs
    parent.send(worker.port)
    worker.run(counters)


@dataclass(frozen=True)
class StandInProcess:
    role: Role
    address: Address
    pid: int


@contextmanager
def simulated_workers(
    roles: list[Role], model: SimulatedModel, counters: SharedCounters
) -> Iterator[list[StandInProcess]]:
    """One process for each of `roles`, listening on loopback."""
    with ExitStack() as stack:
        starting = []
        for role in roles:
            ours, theirs = multiprocessing.Pipe()
            process = stack.enter_context(child(role, _serve, role, model, counters, theirs))
            theirs.close()
            starting.append((role, ours, process.pid or 0))
        try:
            workers = [
                StandInProcess(role, Address("127.0.0.1", pipe.recv()), pid)
                for role, pipe, pid in starting
            ]
        except EOFError:
            raise ValueError("a simulated worker did not start, for the reason above") from None
        yield workers


class _CountingClient(asyncio.Protocol):
    """Reads the response raw: parsing HTTP would cost more than the router spends writing it."""

    def __init__(self, stream: int, counters: SharedCounters) -> None:
        self.ended: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._stream, self._mark, self._other = stream, MARK.encode(), b""
        self._tokens, self._merged = counters.tokens_received, counters.tokens_merged

    def data_received(self, data: bytes) -> None:
        if tokens := data.count(self._mark):
            self._tokens[self._stream] += tokens
            # A count of events would be read a moment after that of tokens, and distort the ratio.
            self._merged[self._stream] += max(0, tokens - data.count(b"data:"))
        else:
            self._other += data

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.ended.done():
            self.ended.set_result(self._other)


def count_streams(router: Address, streams: range, counters: SharedCounters) -> None:
    """Keep endless streams open and count their tokens. Exits if one ends."""
    raise SystemExit(f"a stream ended early with {uvloop.run(_count(router, streams, counters))!r}")


async def _count(router: Address, streams: range, counters: SharedCounters) -> bytes:
    endings = []
    for stream in streams:
        transport, client = await asyncio.get_running_loop().create_connection(
            partial(_CountingClient, stream, counters), router.host, router.port
        )
        body = completion_request(MODEL_NAME, numbered_prompt(stream), ENDLESS_TOKENS)
        transport.write(
            f"POST /v1/completions HTTP/1.1\r\nHost: {router}\r\nConnection: close\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n".encode()
            + body
        )
        endings.append(client.ended)
    return (await next(asyncio.as_completed(endings)))[-500:]
