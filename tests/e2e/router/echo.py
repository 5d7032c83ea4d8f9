"""A worker on a thread of the test, whose answer is its prompt over and over.

A test so chooses the output through the prompt, and reads what the router asked for in `jobs`.
"""

import random
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import SimpleQueue

import msgspec
import zmq
from msgspec.structs import replace

from common.wire import messages as wire
from common.wire import sockets
from common.wire.address import Address
from common.wire.info import Compatibility, WorkerInfo
from tests.e2e.router.vocabularies import byte_level, model_files
from tests.support.client import MODEL_NAME

TOKENIZER = byte_level()
VOCAB_SIZE = 512
MAX_MODEL_LEN = 2048


def ids(text):
    return TOKENIZER.encode(text, add_special_tokens=False).ids


def _score(token, value, alternatives):
    ranks = range(alternatives)
    top = [(token + rank) % VOCAB_SIZE for rank in ranks]
    return wire.Logprobs(float(value), top, [float(value - rank) for rank in ranks])


class EchoWorker:
    def __init__(self, role, host="127.0.0.1", port=0, files=None, secret=None, **info):
        self.role = role
        self.jobs = []
        self.open = {}
        """By attempt: its router, its job and its next position."""
        self.pause_at = None
        """No token of this position or a later one is sent for now."""
        self.rejection = None
        self.script = None
        """Tokens to answer with in place of the prompt's."""
        self.cached = 0
        """The tokens that it says it had cached, of any prompt."""
        self.listing = wire.CacheChanges(0, [], [], whole=True)
        self.refuses_tails = False
        self.burst = 1
        """How many tokens of one attempt go into a message."""
        self.flushes = []
        """The Authorization header of each."""
        self._files = files or model_files(TOKENIZER)
        self._routers, self._raw = set(), SimpleQueue()
        self._stopping = threading.Event()
        self._context = zmq.Context()
        self._socket, message_port = sockets.listen(self._context, Address(host, 0), secret)
        name = info.get("served_model_name", MODEL_NAME)
        defaults = {
            "state": "ready",
            "served_model_name": name,
            "vocab_size": VOCAB_SIZE,
            "max_model_len": MAX_MODEL_LEN,
            "kv_tokens_total": 1 << 24,
            "max_running_requests": 256,
            "has_secret": secret is not None,
            "text_digest": str(hash(tuple(self._files.items()))),
            "compatibility": Compatibility(wire.PROTOCOL_VERSION, "", name, "", "", "", "", 16, 0),
        }
        self.info = WorkerInfo(
            role=role,
            instance=random.getrandbits(63),
            advertise_host=host,
            message_port=message_port,
            **defaults | info,
        )
        self._http = self._listen(host, port)
        self.port = self._http.server_address[1]
        self.address = str(Address(host, self.port))
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def send_raw(self, *frames):
        """One message of these frames, to every router."""
        self._raw.put(frames)

    def close(self):
        if not self._stopping.is_set():
            self._stopping.set()
            self._http.shutdown()
            self._http.server_close()
            self._thread.join()
            self._socket.close()
            self._context.term()

    def _listen(self, host, port):
        pages = {
            "/info": msgspec.json.encode(self.info),
            "/model": msgspec.msgpack.encode(self._files),
            "/flush_cache": b"{}",
        }

        flushes = self.flushes

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                flushes.append(self.headers["Authorization"])
                self.do_GET()

            def do_GET(self):
                with suppress(ConnectionError):
                    self.send_response_only(200)
                    self.end_headers()
                    self.wfile.write(pages[self.path])

        class Server(ThreadingHTTPServer):
            address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        server = Server((host, port), Handler)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        return server

    def _run(self):
        while not self._stopping.is_set():
            while not self._raw.empty():
                frames = self._raw.get()
                for router in self._routers:
                    self._socket.send_multipart([router, *frames])
            wait_ms = 0 if self._step() else 10
            while self._socket.poll(wait_ms):
                router, frame = self._socket.recv_multipart()
                self._receive(router, msgspec.msgpack.decode(frame, type=wire.ToWorker))
                wait_ms = 0

    def _receive(self, router, message):
        self._routers.add(router)
        match message:
            case wire.Ping():
                held = [attempt for attempt, entry in self.open.items() if entry[0] == router]
                pong = wire.Pong(self.info.instance, "ready", held, len(self.open))
                self._send(router, replace(pong, cache_serial=self.listing.serial))
            case wire.ListCache():
                self._send(router, self.listing)
            case wire.Generate(job, tail=int()) if self.refuses_tails:
                self._send(router, wire.Failed(job.attempt, wire.Cause.UNCACHED, ""))
            case wire.Cancel(attempt):
                self.open.pop(attempt, None)
            case wire.Prefill(job) | wire.Generate(job):
                self.jobs.append(job)
                if self.rejection:
                    failed = wire.Failed(job.attempt, wire.Cause.REJECTED, self.rejection)
                    self._send(router, failed)
                else:
                    self.open[job.attempt] = router, job, len(job.output)
                    for fork in getattr(message, "forks", ()):
                        sampling = replace(job.sampling, seed=fork.seed, score_prompt=False)
                        self.jobs.append(replace(job, attempt=fork.attempt, sampling=sampling))
                        self.open[fork.attempt] = router, self.jobs[-1], 0

    def _step(self):
        pause_at = self.pause_at
        due = [entry for entry in self.open.values() if pause_at is None or entry[2] < pause_at]
        for router, job, position in due:
            message = wire.Tokens([], [], [], {}, {}, {})
            for row in range(self.burst):
                self._add_token(message, job, position + row)
                self.open[job.attempt] = router, job, position + row + 1
                if message.finished or self.role == "prefill":
                    del self.open[job.attempt]
                    break
            self._send(router, message)
        return bool(due)

    def _add_token(self, message, job, position):
        tokens, row = self.script or job.prompt, len(message.tokens)
        token = tokens[position % len(tokens)]
        message.attempts.append(job.attempt)
        message.positions.append(position)
        message.tokens.append(token)
        if position == 0 and self.cached:
            message.cached[row] = self.cached
        if token in job.sampling.stop_token_ids:
            message.finished[row] = "stop"
        elif position + 1 == job.max_new_tokens:
            message.finished[row] = "length"
        if (count := job.sampling.logprobs) is not None:
            scores = None
            if job.sampling.score_prompt and position == 0:
                scores = [_score(t, -at, count) for at, t in enumerate(job.prompt[1:], 1)]
            scored = _score(token, -(position + 1) / 4, count)
            message.logprobs[row] = replace(scored, prompt=scores)

    def _send(self, router, message):
        self._socket.send_multipart([router, msgspec.msgpack.encode(message)])
