"""Turns settings dataclasses into commands, so that each flag is declared once."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import typer

Settings = TypeVar("Settings")

CONTEXT = inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)
"""Among a command's flags, makes Typer pass its context too."""


def flags_of(settings: type) -> dict[str, inspect.Parameter]:
    """The fields of a settings dataclass, each with its `typer.Option` and default."""
    fields = inspect.signature(settings, eval_str=True).parameters
    return {name: field.replace(kind=field.KEYWORD_ONLY) for name, field in fields.items()}


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def set_flags(function: Callable[..., None], flags: Iterable[inspect.Parameter]) -> None:
    """Makes Typer see `flags` as the parameters of `function`, and pass them by name."""
    signature = inspect.Signature(list(flags))
    function.__signature__ = signature  # type: ignore[attr-defined]
    function.__annotations__ = {name: p.annotation for name, p in signature.parameters.items()}


def command_with(
    flags: Iterable[inspect.Parameter], run: Callable[..., None], summary: str
) -> typer.Typer:
    """A command that takes `flags` and passes them to `run` by name."""

    def invoke(**values: Any) -> None:
        run(**values)

    set_flags(invoke, flags)
    app = typer.Typer(add_completion=False)
    app.command(help=summary)(invoke)
    return app


def command(settings: type[Settings], run: Callable[[Settings], None], summary: str) -> typer.Typer:
    """A command with one flag for each field of `settings`."""
    return command_with(
        flags_of(settings).values(), lambda **values: run(settings(**values)), summary
    )


def to_arguments(values: Mapping[str, Any]) -> list[str]:
    """The command line that sets these fields: `{"page_size": 16}` gives `--page-size=16`."""
    arguments = []
    for name, value in values.items():
        flag = flag_name(name)
        if isinstance(value, bool):
            arguments.append(flag if value else flag_name(f"no_{name}"))
        elif isinstance(value, list | tuple):
            arguments += [f"{flag}={item}" for item in value]
        elif value is not None:
            arguments.append(f"{flag}={value}")
    return arguments
