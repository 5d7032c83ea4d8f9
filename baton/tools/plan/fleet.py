"""A simulated fleet behind the router's real core."""

from collections.abc import Callable
from random import Random
from typing import cast

from baton.sim.timeline import Timeline
from baton.sim.worker import MODEL, ROUTER, SimWorker
from baton.tools.plan.deployment import MESSAGE_SECONDS, Deployment, FleetLayout
from baton.tools.plan.hardware import ending_at
from baton.tools.plan.traffic import Request
from common.wire.info import Role
from common.wire.messages import Message, ToRouter
from router.cluster.driver import TICK_SECONDS
from router.core.actions import Abort, Emit, Send
from router.core.dispatcher import Dispatcher
from router.core.sequence import ModelKey, RoutedSequence


class Stream:
    """What one client has seen of its answer."""

    __slots__ = ("first_at", "last_at", "request", "sent_at", "slow_gaps", "tokens")

    def __init__(self, request: Request, now: float) -> None:
        self.request, self.sent_at = request, now
        self.first_at = self.last_at = now
        self.tokens = self.slow_gaps = 0

    @property
    def ended(self) -> bool:
        return self.tokens == self.request.output_tokens


class Cluster:
    """Calls `on_end` after an answer's last token, and counts gaps above `slow_gap` seconds."""

    def __init__(
        self,
        deployment: Deployment,
        layout: FleetLayout,
        on_end: Callable[[Stream], None],
        slow_gap: float = float("inf"),
    ) -> None:
        self.timeline = timeline = Timeline()
        self._on_end, self._slow_gap = on_end, slow_gap
        self._core = Dispatcher(deployment.policy, Random(0), timeline.now)
        self.open: dict[RoutedSequence, Stream] = {}
        self._workers: dict[str, SimWorker] = {}
        for number in range(layout.prefill + layout.decode):
            role: Role = "prefill" if number < layout.prefill else "decode"
            worker = SimWorker(
                role, number, layout.chunk_tokens, deployment, timeline, self._workers, self._hear
            )
            self._workers[worker.address] = worker
            self._core.join(worker.address, worker.info)
        self._tick()
        # Until every worker has answered the router.
        timeline.after(TICK_SECONDS, timeline.stop)
        timeline.run()

    def submit(self, request: Request) -> Stream:
        sampling = ending_at(request.prompt_tokens + request.output_tokens)
        sequence = RoutedSequence(
            ModelKey(MODEL, MODEL), request.prompt(), request.max_tokens, sampling
        )
        stream = self.open[sequence] = Stream(request, self.timeline.now)
        self._core.submit(sequence)
        self._act()
        return stream

    def totals(self) -> dict[str, float]:
        """The workers' counters, summed."""
        totals: dict[str, float] = {}
        for worker in self._workers.values():
            for name, value in worker.engine.stats().items():
                totals[name] = totals.get(name, 0) + value
        return totals

    def _tick(self) -> None:
        self._core.tick(self.timeline.now)
        self._act()
        self.timeline.after(TICK_SECONDS, self._tick)

    def _hear(self, address: str, message: Message) -> None:
        """Takes no time, which halves the events and changes no gap between tokens."""
        self._core.receive(address, cast(ToRouter, message))
        self._act()

    def _act(self) -> None:
        now, streams, slow_gap = self.timeline.now, self.open, self._slow_gap
        while actions := self._core.take_actions():
            for action in actions:
                if type(action) is Emit:
                    stream = streams[action.sequence]
                    if action.token is not None:
                        if not stream.tokens:
                            stream.first_at = now
                        elif now - stream.last_at > slow_gap:
                            stream.slow_gaps += 1
                        stream.tokens += 1
                        stream.last_at = now
                    if action.finish:
                        self.timeline.at(now, self._on_end, streams.pop(action.sequence))
                elif type(action) is Send:
                    receive = self._workers[action.address].receive
                    self.timeline.after(MESSAGE_SECONDS, receive, ROUTER, action.message)
                elif type(action) is Abort:
                    raise ValueError(f"the simulated fleet refused a request: {action.detail}")
