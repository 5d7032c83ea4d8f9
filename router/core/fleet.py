"""Which workers there are, which of them may be paired, and whether the fleet can serve."""

from typing import NamedTuple

from common.wire.info import Role
from router.core.sequence import ModelKey
from router.core.worker import Worker

AVOID_PAIR_SECONDS = 15.0
SLOW_WORKER_SECONDS = 30.0


class Limits(NamedTuple):
    max_model_len: int
    pool_tokens: int
    """A prompt must be shorter than this."""
    vocab_size: int
    logits_processors: frozenset[str] = frozenset()
    """The names that every worker has."""


class Fleet:
    def __init__(self, prefill_wait: float) -> None:
        self.workers: dict[str, Worker] = {}
        self._prefill_wait = prefill_wait
        self._decode_since: float | None = None
        self._waited = False
        self._paired_before = False
        self._avoided: dict[tuple[int, int], float] = {}
        """By instance: a read also fails when its source dies, and a successor may be fine."""

    def update(self, now: float) -> None:
        """Take note of the time, and of any change in the workers' states."""
        self._avoided = {pair: until for pair, until in self._avoided.items() if until > now}
        for worker in self.workers.values():
            if worker.slow_until is not None and worker.slow_until <= now:
                worker.slow_until = None
        decoders = self.serving("decode")
        if decoders and self._decode_since is None:
            self._decode_since = now
        if self._decode_since is not None:
            self._waited = now - self._decode_since >= self._prefill_wait
        self._paired_before = self._paired_before or any(map(self._has_match, decoders))

    def serving(self, role: Role, model: ModelKey | None = None) -> list[Worker]:
        """The workers that take new attempts. A slow one does only when it has no peer left."""
        ready = [
            worker
            for worker in self.workers.values()
            if worker.info.role == role and worker.ready and model in (None, worker.model)
        ]
        covered = {worker.model for worker in ready if worker.slow_until is None}
        return [w for w in ready if w.slow_until is None or w.model not in covered]

    def can_pair(self, prefill: Worker, decode: Worker) -> bool:
        pair = prefill.info.instance, decode.info.instance
        return prefill.matches(decode) and pair not in self._avoided

    def avoid(self, prefill: Worker, decode: Worker, now: float) -> None:
        self._avoided[prefill.info.instance, decode.info.instance] = now + AVOID_PAIR_SECONDS

    def take_out_if_slow(self, worker: Worker, now: float) -> bool:
        """Judge the worker's latest rates against its peers'."""
        peers = [
            peer.pace.rates
            for peer in self.serving(worker.info.role, worker.model)
            if peer is not worker and peer.matches(worker) and peer.pace.rates
        ]
        if not worker.pace.stays_behind(peers) or worker.slow_until is not None:
            return False
        worker.slow_until = now + SLOW_WORKER_SECONDS
        return True

    def mismatch(self) -> str | None:
        """How the roles differ, if there are both and no two have ever matched."""
        if self._paired_before:
            return None
        prefillers, decoders = self.serving("prefill"), self.serving("decode")
        if not prefillers or not decoders:
            return None
        return _describe_mismatch(prefillers[0], decoders[0])

    def unpaired(self) -> dict[str, str]:
        """By address, why a worker matches none of the other role's, if there are any."""
        prefillers, decoders = self.serving("prefill"), self.serving("decode")
        if not prefillers or not decoders:
            return {}
        lone_prefillers = [p for p in prefillers if not any(map(p.matches, decoders))]
        lone_decoders = [d for d in decoders if not any(map(d.matches, prefillers))]
        return {p.address: _describe_mismatch(p, decoders[0]) for p in lone_prefillers} | {
            d.address: _describe_mismatch(prefillers[0], d) for d in lone_decoders
        }

    def concerns(self) -> set[str]:
        """What keeps workers from being paired, for the log."""
        concerns = set(self.unpaired().values())
        if (
            self._prefill_wait
            and self._waited
            and self.serving("decode")
            and not self.serving("prefill")
        ):
            concerns.add("no prefill worker is ready, so decode workers compute the prompts")
        return concerns

    def not_ready(self) -> str | None:
        """Why new requests cannot start, or None if they can."""
        if not self.serving("decode"):
            return "no decode worker is ready"
        if self._paired_before:
            return None
        return self.mismatch() or (None if self._waited else "no prefill worker is ready")

    def choose_model(self, name: str | None) -> ModelKey | None:
        """The checkpoint for a new request. One name has two while a fleet is being rolled."""
        decoders = [w for w in self.serving("decode") if name in (None, w.model.name)]
        if len({worker.model for worker in decoders}) > 1:
            decoders = [worker for worker in decoders if self._has_match(worker)] or decoders
            decoders.sort(key=lambda worker: len(worker.attempts) + worker.foreign_requests)
        return decoders[0].model if decoders else None

    def limits(self, model: ModelKey) -> Limits:
        """What a new request for a model from `choose_model` must keep to."""
        decoders = self.serving("decode", model)
        prefillers = [p for p in self.serving("prefill", model) if any(map(p.matches, decoders))]
        roles = [[w.info for w in workers] for workers in (decoders, prefillers) if workers]
        return Limits(
            max_model_len=min(info.max_model_len for role in roles for info in role),
            pool_tokens=min(max(info.kv_tokens_total for info in role) for role in roles),
            vocab_size=decoders[0].info.vocab_size,
            logits_processors=frozenset(decoders[0].info.logits_processors).intersection(
                *(info.logits_processors for role in roles for info in role)
            ),
        )

    def _has_match(self, decode: Worker) -> bool:
        return any(map(decode.matches, self.serving("prefill")))


def _describe_mismatch(prefill: Worker, decode: Worker) -> str:
    differences = prefill.info.compatibility.differences(decode.info.compatibility)
    if prefill.model.name != decode.model.name:
        names = f"{prefill.model.name!r} and {decode.model.name!r}"
        differences.append(f"--served-model-name is {names}")
    return (
        f"prefill worker {prefill.address} and decode worker {decode.address} cannot be "
        f"paired: {', '.join(differences)}. Start both with the same model and settings"
    )
