"""Turns settings dataclasses into commands, so that each flag is declared once."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import Any, get_type_hints

import typer

CONTEXT = inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)
"""Among a command's flags, makes Typer pass its context too."""


def flags_of(settings: type) -> dict[str, inspect.Parameter]:
    """The fields of a settings dataclass, each with its `typer.Option` and default."""
    fields = inspect.signature(settings, eval_str=True).parameters
    return {name: field.replace(kind=field.KEYWORD_ONLY) for name, field in fields.items()}


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def with_flags(flags: Iterable[inspect.Parameter], run: Callable[..., None]) -> Callable[..., None]:
    """A function whose parameters Typer sees as `flags`. It passes them to `run` by name."""

    def invoke(**values: Any) -> None:
        run(**values)

    signature = inspect.Signature(list(flags))
    invoke.__signature__ = signature  # type: ignore[attr-defined]
    invoke.__annotations__ = {name: p.annotation for name, p in signature.parameters.items()}
    invoke.__name__, invoke.__doc__ = run.__name__, run.__doc__
    return invoke


def with_settings(run: Callable[[Any], None]) -> Callable[..., None]:
    """Gives a command one flag for each field of the dataclass that is its `settings`."""
    settings = get_type_hints(run)["settings"]
    build = wraps(run)(lambda **values: run(settings(**values)))
    return with_flags(flags_of(settings).values(), build)


def command(run: Callable[..., None], summary: str) -> typer.Typer:
    app = typer.Typer(add_completion=False)
    app.command(help=summary)(run)
    return app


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
