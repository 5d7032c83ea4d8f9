"""Turns settings dataclasses into commands, so that each flag is declared once."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import typer

Settings = TypeVar("Settings")


def flags_of(settings: type) -> dict[str, inspect.Parameter]:
    """The fields of a settings dataclass, each with its `typer.Option` and default."""
    fields = inspect.signature(settings, eval_str=True).parameters
    return {name: field.replace(kind=field.KEYWORD_ONLY) for name, field in fields.items()}


def command_with(
    flags: Iterable[inspect.Parameter], run: Callable[..., None], summary: str
) -> typer.Typer:
    """A command that takes `flags` and passes them to `run` by name."""

    def invoke(**values: Any) -> None:
        run(**values)

    signature = inspect.Signature(list(flags))
    invoke.__signature__ = signature  # type: ignore[attr-defined]
    invoke.__annotations__ = {name: flag.annotation for name, flag in signature.parameters.items()}
    app = typer.Typer(add_completion=False)
    app.command(help=summary)(invoke)
    return app


def command(settings: type[Settings], run: Callable[[Settings], None], summary: str) -> typer.Typer:
    """A command with one flag for each field of `settings`."""
    return command_with(
        flags_of(settings).values(), lambda **values: run(settings(**values)), summary
    )
