"""Workers without a model. They speak the routers' protocol, and their tokens cost nothing."""

import ctypes
import json
import multiprocessing
import random
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.connection import Connection
from multiprocessing.sharedctypes import RawArray, RawValue

import msgspec
import zmq
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from baton.tools.bench import BenchError
from baton.tools.processes import child
from common.wire import sockets
from common.wire.address import Address
from common.wire.info import Compatibility, ModelFiles, Role, WorkerInfo
from common.wire.messages import (
    PROTOCOL_VERSION,
    Cancel,
    FinishReason,
    Generate,
    Message,
    Ping,
    Pong,
    Prefill,
    Tokens,
    ToWorker,
)
from common.wire.secret import Secret

MODEL_NAME = "simulated"
MAX_TOKENS = 1 << 24
ID_BASE = 256
MARK = "Z"
"""Each generated token has this letter once, and nothing else in a completion's stream has it."""
STEPS_AHEAD = 2
"""One step for the router to work on and one waiting: it is never idle, and no backlog grows."""


def tiny_tokenizer(size: int = 4096) -> Tokenizer:
    vocabulary = {"<s>": 0, "</s>": 1} | {f"▁{MARK}{i}": i for i in range(2, size)}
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
            raise BenchError(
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


class Board:
    """Memory shared by a benchmark's processes.

    The protocol has no back-pressure, since no real worker outruns a router. Simulated ones do,
    so with a step time of 0 they wait until clients have received what was sent. Each stream then
    needs a `numbered_prompt`.
    """

    def __init__(self, streams: int, step_seconds: float) -> None:
        self.step_seconds = RawValue(ctypes.c_double, step_seconds)
        self.tokens_received = RawArray(ctypes.c_int64, streams)
        self.tokens_merged = RawArray(ctypes.c_int64, streams)


def numbered_prompt(stream: int) -> list[int]:
    """Tells a worker which stream it serves, in ids that every vocabulary has."""
    return list(divmod(stream, ID_BASE))


@dataclass(slots=True)
class _Sequence:
    stream: int
    position: int
    end: int


class _Worker:
    def __init__(self, socket: zmq.Socket[bytes], model: SimulatedModel, board: Board) -> None:
        self.instance = random.getrandbits(63)
        self.routers: defaultdict[bytes, dict[int, _Sequence]] = defaultdict(dict)
        self._socket, self._outputs, self._board = socket, model.outputs, board

    def run(self) -> None:
        decoder = msgspec.msgpack.Decoder(ToWorker)
        due = time.monotonic()
        while True:
            self._socket.poll(1 if any(self.routers.values()) else None)
            while self._socket.poll(0):
                router, message = self._socket.recv_multipart()
                self._receive(router, decoder.decode(message))
            if (now := time.monotonic()) < due:
                continue
            step_seconds = self._board.step_seconds.value
            due = max(due, now - step_seconds / 2) + step_seconds
            for router, sequences in self.routers.items():
                if sequences and (step_seconds or self._delivered(sequences)):
                    self._step(router, sequences)

    def _receive(self, router: bytes, message: ToWorker) -> None:
        sequences = self.routers[router]
        match message:
            case Ping():
                active = sum(map(len, self.routers.values()))
                self._send(router, Pong(self.instance, "ready", list(sequences), active))
            case Cancel(attempt):
                sequences.pop(attempt, None)
            case Prefill(job) | Generate(job):
                stream = job.prompt[0] * ID_BASE + job.prompt[-1]
                sequence = _Sequence(stream, len(job.output), job.max_new_tokens)
                if isinstance(message, Prefill):
                    self._step(router, {job.attempt: sequence})
                else:
                    sequences.setdefault(job.attempt, sequence)

    def _delivered(self, sequences: dict[int, _Sequence]) -> bool:
        received = self._board.tokens_received
        on_the_way = sum(s.position - received[s.stream] for s in sequences.values())
        return on_the_way <= (STEPS_AHEAD - 1) * len(sequences)

    def _step(self, router: bytes, sequences: dict[int, _Sequence]) -> None:
        attempts, positions = list(sequences), [s.position for s in sequences.values()]
        tokens = [self._outputs[position % len(self._outputs)] for position in positions]
        finished: dict[int, FinishReason] = {}
        for row, sequence in enumerate(sequences.values()):
            sequence.position += 1
            if sequence.position >= sequence.end:
                finished[row] = "length"
        for row in finished:
            del sequences[attempts[row]]
        self._send(router, Tokens(attempts, positions, tokens, finished))

    def _send(self, router: bytes, message: Message) -> None:
        self._socket.send_multipart([router, msgspec.msgpack.encode(message)])


def _serve(role: Role, model: SimulatedModel, board: Board, parent: Connection) -> None:
    secret = Secret.load(None)
    socket, message_port = sockets.listen(zmq.Context(), Address("127.0.0.1", 0), secret)
    worker = _Worker(socket, model, board)
    info = WorkerInfo(
        role=role,
        instance=worker.instance,
        state="ready",
        advertise_host="127.0.0.1",
        message_port=message_port,
        served_model_name=MODEL_NAME,
        vocab_size=model.vocab_size,
        max_model_len=MAX_TOKENS,
        kv_tokens_total=1 << 40,
        max_running_requests=1 << 20,
        compatibility=Compatibility(PROTOCOL_VERSION, "none", MODEL_NAME, "", "", "", "", 64, 0),
        has_secret=secret is not None,
    )
    pages = {
        "/health": lambda: b"{}",
        "/ready": lambda: b"{}",
        "/info": lambda: msgspec.json.encode(info),
        "/model": lambda: msgspec.msgpack.encode(model.files),
        "/stats": lambda: msgspec.json.encode({"role": role, "routers": len(worker.routers)}),
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            body = pages[self.path]() if self.path in pages else b""
            self.send_response_only(200 if body else 404)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    parent.send(server.server_port)
    worker.run()


@dataclass(frozen=True)
class SimulatedWorker:
    role: Role
    address: Address
    pid: int


@contextmanager
def simulated_workers(
    roles: list[Role], model: SimulatedModel, board: Board
) -> Iterator[list[SimulatedWorker]]:
    """One process for each of `roles`, listening on loopback."""
    with ExitStack() as stack:
        starting = []
        for role in roles:
            ours, theirs = multiprocessing.Pipe()
            process = stack.enter_context(child(role, _serve, role, model, board, theirs))
            theirs.close()
            starting.append((role, ours, process.pid or 0))
        try:
            workers = [
                SimulatedWorker(role, Address("127.0.0.1", pipe.recv()), pid)
                for role, pipe, pid in starting
            ]
        except EOFError:
            raise BenchError("a simulated worker did not start, for the reason above") from None
        yield workers
