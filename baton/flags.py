"""Turns a settings dataclass into a command, so that each flag is declared once."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

Settings = TypeVar("Settings")


def command(settings: type[Settings], run: Callable[[Settings], None]) -> Callable[..., None]:
    """A function that Typer reads the fields of `settings` from, and that passes them to `run`."""

    def invoke(**flags: Any) -> None:
        run(settings(**flags))

    invoke.__signature__ = inspect.signature(settings)  # type: ignore[attr-defined]
    invoke.__annotations__ = dict(settings.__annotations__)
    invoke.__doc__ = run.__doc__
    return invoke
