"""One engine with a hand-driven device, clock and peers."""

from collections import deque
from random import Random

from common.kvcache.pages import PagePool
from common.kvcache.prefix import PrefixCache
from common.scheduler.requests import RequestTable
from common.scheduler.scheduler import Engine
from common.step import BatchLimits, StepResult
from common.wire.messages import Generate, Job, Lease, Offer, Prefill, Sampling, Tokens
from decode_node.admission import Estimates
from decode_node.scheduler import DecodeScheduler
from decode_node.speculation import Speculator
from kvtransfer.ranges import PageLayout
from kvtransfer.receiver import ReceiverSetup
from kvtransfer.sender import SenderSetup
from prefill_node.scheduler import PrefillScheduler

PAGE = 4
LAYOUT = PageLayout(layers=2, layer_bytes=100)
VOCABULARY = 1000
ROUTER, PEER, SOURCE, DIGEST = b"router", b"decode", "prefill:1", "same"


class Rig:
    def __init__(self, role="decode", pages=16, rows=8, chunk=64, clip=4096, reserve=512, **more):
        self.now = 0.0
        self.sent, self.reads, self.launched = [], [], deque()
        self.copies = deque()
        cache = PrefixCache() if more.get("cache") or "host" in more else None
        if "host" in more:
            cache.add_host_tier(more["host"], self.copies.append)
        self.pool, requests = (
            PagePool(pages, PAGE, cache),
            RequestTable(self._send, more.get("watcher")),
        )
        limits = BatchLimits(VOCABULARY, more.get("max_model_len", 10_000), rows, chunk)
        if role == "decode":
            pulls = ReceiverSetup(LAYOUT, DIGEST, 2.0, self._send, self.reads.append)
            estimates = more.get("estimates") or Estimates(clip, reserve)
            pause = more.get("yield_seconds", 0.0)
            proposer = more.get("proposer")
            speculator = Speculator(proposer, 4, self.pool, rows) if proposer else None
            always = more.get("yield_always", False)
            self.policy = DecodeScheduler(
                self.pool, requests, limits, estimates, pulls, pause, speculator, always
            )
        else:
            leases = SenderSetup(SOURCE, 0, pages, DIGEST, self._send, Random(0))
            self.policy = PrefillScheduler(self.pool, requests, leases, ())
        self.engine = Engine(1, limits, self.pool, requests, self.policy, 60.0, more.get("equip"))

    def receive(self, message, peer=ROUTER):
        self.engine.receive(peer, message, self.now)

    def generate(self, attempt, prompt, new, source=None, router=ROUTER, tail=None, **fields):
        self.receive(Generate(job(attempt, prompt, new, **fields), source, tail=tail), router)

    def prefill(self, attempt, prompt, **fields):
        self.receive(Prefill(job(attempt, prompt, 100, **fields), handoff=True))

    def offer(self, attempt, pages, ready=None, layers=0, lease=7):
        ready = len(pages) if ready is None else ready
        self.receive(Offer(attempt, Lease(lease, SOURCE, 0, 32, pages, ready, layers)), b"")

    def schedule(self):
        """Launch all that can be, and return it."""
        steps = list(iter(lambda: self.engine.schedule(self.now), None))
        self.launched += steps
        return steps

    def settle(self):
        """End the oldest step. Each token drawn is its own position."""
        step = self.launched.popleft()
        tokens = [step.starts[row] + step.counts[row] for row in step.samples]
        self.engine.report(StepResult(tokens, {}), self.now)
        return step

    def run(self, until=lambda: False):
        """Run until there is no work or `until()` holds, and return the steps."""
        steps = []
        while (self.schedule() or self.launched) and not until():
            steps.append(self.settle())
        return steps

    def end_copies(self):
        while self.copies:
            self.copies.popleft().done()

    @property
    def with_pages(self):
        return {attempt for attempt, s in self.engine.requests.sequences.items() if s.block_table}

    def seen(self, kind):
        return [message for _, message in self.sent if isinstance(message, kind)]

    def output(self, attempt):
        rows = [row for m in self.seen(Tokens) for row in zip(m.attempts, m.tokens, strict=True)]
        return [token for owner, token in rows if owner == attempt]

    def _send(self, peer, message):
        self.sent.append((peer, message))


def job(attempt, prompt, new, output=(), suspect=False, salt=""):
    """`prompt` is a length. Each token is its own position."""
    return Job(attempt, list(range(prompt)), list(output), new, Sampling(), suspect, salt)
