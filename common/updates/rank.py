"""One rank's part in an update. Its jobs run on the thread that launches steps.

Whatever may take long while the worker still serves is begun on another thread, and `settle` is
then asked until it has ended.
"""

import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from msgspec import json

from common.models.checkpoint import fetch, fingerprint, weight_files
from common.models.model import Model
from common.models.weights import StoredWeights
from common.updates.folder import Signature, signature
from common.updates.group import Group
from common.wire.updates import FromGroup, Join

PENDING = "the update's work has not ended yet"


class _Staged(NamedTuple):
    weights: StoredWeights
    files: list[Path]
    signature: Signature


class Rank:
    def __init__(self, model: Model, impl: str) -> None:
        self._model, self._impl = model, impl
        self._groups: dict[str, Group] = {}
        self._work: Future[_Staged | None] = Future()
        """The last that was begun. Earlier work that still runs can thus stage nothing."""
        self._memory: BinaryIO | None = None
        """The tensors that were sent, as a file in host memory."""

    @property
    def jobs(self) -> Mapping[str, Callable[[bytes], None]]:
        return {
            "open_folder": lambda payload: self._begin(partial(self._open_folder, payload)),
            "write": self._write,
            "open_written": lambda _: self._begin(self._open_written),
            "join": lambda payload: self._begin(partial(self._join, payload)),
            "receive": self._begin_to_receive,
            "leave": self._leave,
            "settle": self._settle,
            "verify": self._verify,
            "assign": self._assign,
            "discard": self._discard,
        }

    def _begin(self, work: Callable[[], _Staged | None], beside: bool = True) -> None:
        self._work = done = Future[_Staged | None]()

        def attempt() -> None:
            try:
                if (device := self._model.embedding.device).type == "cuda":
                    torch.cuda.set_device(device)
                done.set_result(work())
            except Exception as error:
                done.set_exception(ValueError(str(error).strip().partition("\n")[0][:500]))

        if beside:
            threading.Thread(target=attempt, daemon=True).start()
        else:
            attempt()

    def _settle(self, _: bytes) -> None:
        if not self._work.done():
            raise ValueError(PENDING)
        self._work.result()

    def _open_folder(self, payload: bytes) -> _Staged:
        path, expected = json.decode(payload, type=tuple[str, str])
        folder = fetch(path, None, True, self._impl)
        if fingerprint(folder, files := weight_files(folder)) != expected:
            raise ValueError(
                f"{path} is still being written, or differs between the worker's hosts"
            )
        return self._stage(files, whole=True)

    def _file(self) -> BinaryIO:
        self._memory = self._memory or os.fdopen(os.memfd_create("baton-update"), "wb")
        return self._memory

    def _write(self, part: bytes) -> None:
        self._file().write(part)

    def _open_written(self) -> _Staged:
        self._file().flush()
        path = Path(f"/proc/self/fd/{self._file().fileno()}")
        try:
            return self._stage([path], whole=False)
        except ValueError as error:
            raise ValueError(str(error).replace(str(path), "what was sent")) from None

    def _stage(self, files: list[Path], whole: bool) -> _Staged:
        before, weights = signature(files), StoredWeights(files)
        if not self._model.ranks.rank:  # It reads whole tensors, so once is enough.
            self._model.parameters.check(weights, whole)
        return _Staged(weights, files, before)

    def _join(self, payload: bytes) -> None:
        order, model = json.decode(payload, type=Join), self._model
        self._groups[order.group] = Group(order, model.ranks.rank, model.embedding.device)

    def _begin_to_receive(self, payload: bytes) -> None:
        tensors = json.decode(payload, type=FromGroup)
        group = self._groups[tensors.group]
        # Two NCCL communicators can deadlock unless all ranks use them in one order.
        beside = not group.uses_nccl or self._model.ranks.size == 1
        self._begin(partial(group.receive, tensors, self._file()), beside)

    def _leave(self, name: bytes) -> None:
        if group := self._groups.pop(name.decode(), None):
            group.close()

    def _staged(self) -> _Staged:
        staged = self._work.result(timeout=0)
        assert staged
        return staged

    def _verify(self, _: bytes) -> None:
        _weights, files, before = self._staged()
        if not all(map(Path.exists, files)) or signature(files) != before:
            raise ValueError("the checkpoint's files were changed during the update")

    def _assign(self, _: bytes) -> None:
        with torch.inference_mode():
            self._model.parameters.assign(self._staged().weights)
        if (device := self._model.embedding.device).type == "cuda":
            torch.cuda.synchronize(device)
        self._verify(b"")

    def _discard(self, _: bytes) -> None:
        if self._memory:
            self._memory.close()
        self._memory, self._work = None, Future()
