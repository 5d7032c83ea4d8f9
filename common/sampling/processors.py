"""Logits processors. The operator names their code at start-up, and requests choose by name."""

import json
import pkgutil
from collections.abc import Callable
from typing import Any

from common.wire.messages import Processor

Process = Callable[[list[int], list[int], Any], Any]
"""From the prompt, the output so far and a float32 tensor [vocabulary], to new logits."""


class Processors:
    def __init__(self, specifications: list[str]) -> None:
        """Each is `name=module:factory`. The factory takes a request's arguments."""
        self._factories: dict[str, Callable[..., Process]] = {}
        for specification in specifications:
            name, _, target = specification.partition("=")
            problem = f"--logits-processor {specification}"
            if not name or not target or name in self._factories:
                raise ValueError(f"{problem}: write name=module:factory, with each name once")
            try:
                self._factories[name] = pkgutil.resolve_name(target)
            except (ImportError, AttributeError, ValueError) as error:
                raise ValueError(f"{problem} cannot be loaded: {error}") from None
            if not callable(self._factories[name]):
                raise ValueError(f"{problem}: {target} is not callable")

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._factories)

    def make(self, wanted: Processor) -> Process:
        if wanted.name not in self._factories:
            raise ValueError(f"this worker has no logits processor {wanted.name!r}")
        try:
            return self._factories[wanted.name](**json.loads(wanted.arguments))
        except Exception as error:  # The operator's code may fail in any way.
            raise ValueError(describe_failure(wanted, error)) from None


def describe_failure(processor: Processor, error: Exception) -> str:
    return f"the logits processor {processor.name!r} failed: {str(error)[:300]}"
