"""Starts a cluster's processes together, restarts those that fail, and stops them in order."""

import logging
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import httpx

from baton.up.process import Process

log = logging.getLogger(__name__)

Output = Callable[[str, str], None]
"""Takes a service's name and one of its lines."""


@dataclass(frozen=True)
class Timing:
    """In seconds."""

    start_poll: float = 0.05
    poll: float = 0.25
    probe: float = 2.0
    sick: float = 3.0
    """How long /health may answer with an error."""
    silent: float = 30.0
    """How long a process that has been ready may leave /health unanswered."""
    first_pause: float = 0.5
    longest_pause: float = 30.0
    """The pause before a restart doubles up to this, and starts over after a run this long."""


@dataclass(frozen=True)
class ServiceSpec:
    name: str
    command: Sequence[str]
    env: Mapping[str, str]
    url: str


class _Service:
    """One service and its current process."""

    def __init__(self, service: ServiceSpec, timing: Timing, output: Output) -> None:
        self.service, self._timing, self._output = service, timing, output
        self._pause = timing.first_pause
        self.start()

    def start(self) -> None:
        service = self.service
        self.process = Process(service.command, service.env, partial(self._output, service.name))
        self.started_at = self._healthy_at = time.monotonic()
        self.ready_at: float | None = None
        self.restart_at: float | None = None

    def check(self, http: httpx.Client) -> str | None:
        """Probe the process. If it has failed, end it and say why."""
        if self.process.exit_code() is not None:
            self.process.kill()
            return self.process.cause_of_death()
        health = self._probe(http, "/health")
        now = time.monotonic()
        if health == 200 and self.ready_at is None and self._probe(http, "/ready") == 200:
            self.ready_at = now
            log.info("%s is ready after %.1f s", self.service.name, now - self.started_at)
        # Loading a model may take any time, so silence counts only once it has been ready.
        if health == 200 or (health is None and self.ready_at is None):
            self._healthy_at = now
        elif now - self._healthy_at > (self._timing.sick if health else self._timing.silent):
            self.process.kill()
            return f"its /health kept answering {health}" if health else "it stopped answering"
        return None

    def schedule_restart(self) -> float:
        now = time.monotonic()
        if self.ready_at is not None and now - self.ready_at > self._timing.longest_pause:
            self._pause = self._timing.first_pause
        pause, self._pause = self._pause, min(2 * self._pause, self._timing.longest_pause)
        self.restart_at = now + pause
        return pause

    def _probe(self, http: httpx.Client, path: str) -> int | None:
        try:
            return http.get(self.service.url + path).status_code
        except httpx.TransportError:
            return None


class Supervisor:
    """Runs `services`. Leaving its `with` block kills whatever still runs, last first."""

    def __init__(self, services: Sequence[ServiceSpec], output: Output, timing: Timing) -> None:
        self._timing = timing
        self._running = [_Service(service, timing, output) for service in services]
        # Probes stay on this machine, and the router's certificate names its public host.
        self._http = httpx.Client(timeout=timing.probe, trust_env=False, verify=False)

    def __enter__(self) -> "Supervisor":
        return self

    def __exit__(self, *error: object) -> None:
        for each in reversed(self._running):
            each.process.kill()
        self._http.close()

    def wait_until_ready(self) -> None:
        """Raises the error of the first service that cannot start."""
        while any(each.ready_at is None for each in self._running):
            time.sleep(self._timing.start_poll)
            for each in self._running:
                if cause := each.check(self._http):
                    raise ChildProcessError(f"{each.service.name} could not start: {cause}")

    def restart_failed(self) -> None:
        """One round of watching. Call it in a loop."""
        time.sleep(self._timing.poll)
        for each in self._running:
            if each.restart_at is not None:
                if time.monotonic() >= each.restart_at:
                    each.start()
            elif cause := each.check(self._http):
                name, pause = each.service.name, each.schedule_restart()
                log.warning("Restarting %s in %g s, because: %s", name, pause, cause)

    def drain(self, services: Sequence[ServiceSpec], seconds: float) -> None:
        """Ask these services to finish their requests and exit, and wait up to `seconds`."""
        chosen = [each for each in self._running if each.service in services]
        for each in chosen:
            each.process.signal(signal.SIGTERM)
        deadline = time.monotonic() + seconds
        for each in chosen:
            if each.process.exit_code(wait=deadline - time.monotonic()) is None:
                log.warning("%s has not exited after %g s", each.service.name, seconds)
