"""What follows from the set of workers that serve. Each answer is worked out once.

A lineup is replaced whenever that set changes, so no request has to look at every worker.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

from common.wire.info import Role
from router.core.keys import KeySpace
from router.core.sequence import ModelKey, Sequence
from router.core.worker import Worker

Pair = tuple[int, int]
"""The instances of a prefill and a decode worker."""


class Limits(NamedTuple):
    max_model_len: int
    pool_tokens: int
    """A prompt must be shorter than this."""
    vocab_size: int
    logits_processors: frozenset[str] = frozenset()
    """The names that every worker has."""


class Group:
    """Workers of one role and model to choose from."""

    def __init__(self, workers: list[Worker]) -> None:
        self.workers = workers
        self.ranked = all(worker.ready for worker in workers)
        self.by_slot = {worker.cache.slot: worker for worker in workers}
        self.bits = sum(worker.cache.bits for worker in workers)
        self.key_spaces = sorted({KeySpace.of(w.info) for w in workers if w.info.prefix_cache})

    def __len__(self) -> int:
        return len(self.workers)


NOBODY = Group([])


class Fitting(NamedTuple):
    """The workers that are large enough for a sequence."""

    prefillers: Group
    decoders: Group
    paired: Group
    """The decode workers that can pull from one of those prefill workers."""


class Lineup:
    def __init__(
        self, workers: Collection[Worker], avoided: Collection[Pair], begun: bool = False
    ) -> None:
        """With `begun`, it also has the workers that take no new answers."""
        ready = [worker for worker in workers if (worker.finishes if begun else worker.ready)]
        covered = {(w.info.role, w.model) for w in ready if w.slow_until is None}
        self._serving: dict[tuple[Role, ModelKey | None], list[Worker]] = {}
        for worker in ready:
            role = worker.info.role
            if worker.slow_until is None or (role, worker.model) not in covered:
                for model in (None, worker.model):
                    self._serving.setdefault((role, model), []).append(worker)
        self._avoided = avoided
        self._pool_sizes = sorted({worker.info.kv_tokens_total for worker in ready})
        self._model_lengths = sorted({worker.info.max_model_len for worker in ready})
        self._fitting: dict[tuple[ModelKey, int, int], Fitting] = {}
        self._limits: dict[ModelKey, Limits] = {}

    def serving(self, role: Role, model: ModelKey | None = None) -> list[Worker]:
        return self._serving.get((role, model), [])

    def fitting(self, sequence: Sequence) -> Fitting:
        size_class = (
            sequence.model,
            bisect_right(self._pool_sizes, sequence.length),
            bisect_left(self._model_lengths, len(sequence.prompt) + sequence.max_new_tokens),
        )
        if size_class not in self._fitting:
            self._fitting[size_class] = self._find_fitting(sequence)
        return self._fitting[size_class]

    def limits(self, model: ModelKey) -> Limits:
        if model not in self._limits:
            self._limits[model] = self._find_limits(model)
        return self._limits[model]

    @cached_property
    def has_pair(self) -> bool:
        return bool(_matching(self.serving("decode"), self.serving("prefill")))

    @cached_property
    def offers(self) -> dict[str | None, list[Worker]]:
        """By a model's name or None, the decode workers that decide which checkpoint it means."""
        everyone, offers = self.serving("decode"), {}
        for name in (None, *{worker.model.name for worker in everyone}):
            decoders = [worker for worker in everyone if name in (None, worker.model.name)]
            if len({worker.model for worker in decoders}) > 1:
                offers[name] = _matching(decoders, self.serving("prefill")) or decoders
            else:
                offers[name] = decoders[:1]
        return offers

    @cached_property
    def unpaired(self) -> dict[str, str]:
        prefillers, decoders = self.serving("prefill"), self.serving("decode")
        if not prefillers or not decoders:
            return {}
        matched = {*_matching(prefillers, decoders), *_matching(decoders, prefillers)}
        return {
            p.address: describe_mismatch(p, decoders[0]) for p in prefillers if p not in matched
        } | {d.address: describe_mismatch(prefillers[0], d) for d in decoders if d not in matched}

    def _find_fitting(self, sequence: Sequence) -> Fitting:
        prefillers = [w for w in self.serving("prefill", sequence.model) if w.fits(sequence)]
        decoders = [w for w in self.serving("decode", sequence.model) if w.fits(sequence)]
        if decoders:  # One that matches none may round differently, or be a mistake.
            prefillers = _matching(prefillers, decoders)
        paired = [
            decode
            for decode in _matching(decoders, prefillers)
            if not self._avoided or any(can_pair(p, decode, self._avoided) for p in prefillers)
        ]
        return Fitting(Group(prefillers), Group(decoders), Group(paired))

    def _find_limits(self, model: ModelKey) -> Limits:
        decoders = self.serving("decode", model)
        prefillers = _matching(self.serving("prefill", model), decoders)
        roles = [[w.info for w in workers] for workers in (decoders, prefillers) if workers]
        return Limits(
            max_model_len=min(info.max_model_len for role in roles for info in role),
            pool_tokens=min(max(info.kv_tokens_total for info in role) for role in roles),
            vocab_size=decoders[0].info.vocab_size,
            logits_processors=frozenset(decoders[0].info.logits_processors).intersection(
                *(info.logits_processors for role in roles for info in role)
            ),
        )


def can_pair(prefill: Worker, decode: Worker, avoided: Collection[Pair]) -> bool:
    return prefill.matches(decode) and (prefill.info.instance, decode.info.instance) not in avoided


def describe_mismatch(prefill: Worker, decode: Worker) -> str:
    differences = prefill.info.compatibility.differences(decode.info.compatibility)
    if prefill.model.name != decode.model.name:
        names = f"{prefill.model.name!r} and {decode.model.name!r}"
        differences.append(f"--served-model-name is {names}")
    return (
        f"prefill worker {prefill.address} and decode worker {decode.address} cannot be "
        f"paired: {', '.join(differences)}. Start both with the same model and settings"
    )


def _matching(workers: list[Worker], others: list[Worker]) -> list[Worker]:
    kinds = {other.kind for other in others}
    return [worker for worker in workers if worker.kind in kinds]
