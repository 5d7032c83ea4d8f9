"""The stand-in worker on a thread of the test, with switches that the test sets.

Its answer is its prompt over and over. So a test chooses the output through the prompt, and reads
what the router asked for in `jobs`.
"""

import threading
from queue import SimpleQueue

from msgspec.structs import replace

from baton.sim.stand_in import StandInServer, stand_in_info
from common.wire import messages as wire
from common.wire.address import Address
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


def _logprobs(job, position, token):
    count, prompt = job.sampling.logprobs, None
    if job.sampling.score_prompt and position == 0:
        prompt = [_score(each, -at, count) for at, each in enumerate(job.prompt[1:], 1)]
    return replace(_score(token, -(position + 1) / 4, count), prompt=prompt)


class EchoWorker(StandInServer):
    """Further keywords are fields of its `WorkerInfo`."""

    def __init__(self, role, host="127.0.0.1", port=0, files=None, secret=None, **fields):
        self.role = role
        self.jobs = []
        self.pause_at = None
        """No token of this position or a later one is sent for now."""
        self.rejection = None
        self.cached = 0
        """The tokens that it says it had cached, of any prompt."""
        self.refuses_tails = False
        self.burst = 1
        """How many tokens of one attempt go into a message."""
        self.flushes = []
        """The Authorization header of each."""
        files = files or model_files(TOKENIZER)
        defaults = {
            "vocab_size": VOCAB_SIZE,
            "max_model_len": MAX_MODEL_LEN,
            "kv_tokens_total": 1 << 24,
            "max_running_requests": 256,
            "text_digest": str(hash(tuple(files.items()))),
        }
        name = fields.get("served_model_name", MODEL_NAME)
        info = stand_in_info(role, name, 16, **defaults | fields)
        super().__init__(info, files, Address(host, port), secret)
        self.address = str(Address(host, self.port))
        self._raw, self._stopping = SimpleQueue(), threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def open(self):
        """By attempt: its router and its `OpenJob`. Copied first, since the thread changes them."""
        return {
            attempt: (router, opened)
            for router, jobs in self.routers.copy().items()
            for attempt, opened in jobs.copy().items()
        }

    def send_raw(self, *frames):
        """One message of these frames, to every router."""
        self._raw.put(frames)

    def close(self):
        if not self._stopping.is_set():
            self._stopping.set()
            self._thread.join()
            super().close()

    def answer_http(self, path, authorization):
        if path == "/flush_cache":
            self.flushes.append(authorization)
        return super().answer_http(path, authorization)

    def uncached_tokens(self, job):
        return len(job.prompt) if self.refuses_tails else 0

    def start(self, router, job, order):
        self.jobs.append(job)
        if self.rejection:
            self.send(router, wire.Failed(job.attempt, wire.Cause.REJECTED, self.rejection))
        else:
            super().start(router, job, order)

    def _run(self):
        while not self._stopping.is_set():
            while not self._raw.empty():
                frames = self._raw.get()
                for router in self.routers:
                    self.socket.send_multipart([router, *frames])
            pause_at = self.pause_at
            due = [e for e in self.open.values() if pause_at is None or e[1].position < pause_at]
            for router, opened in due:
                self._send_tokens(router, opened.job)
            self.poll(0 if due else 10)

    def _send_tokens(self, router, job):
        message = self.step(router, [job.attempt] * self.burst)
        for row, position in enumerate(message.positions):
            if position == 0 and self.cached:
                message.cached[row] = self.cached
            if job.sampling.logprobs is not None:
                message.logprobs[row] = _logprobs(job, position, message.tokens[row])
        self.send(router, message)
