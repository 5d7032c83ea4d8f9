"""The `baton bench` commands. Each imports what it needs when it runs."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import typer

from baton.bench import BenchError
from baton.bench.settings import LoadSettings, RouterBenchSettings
from baton.flags import command

Settings = TypeVar("Settings")

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def load(context: typer.Context, **flags: Any) -> None:
    """Measure an OpenAI-compatible server under load, or with a command, one part of Baton."""
    settings = LoadSettings(**flags)
    if context.invoked_subcommand is None:
        from baton.bench.load import run_load

        _run(run_load, settings)
    elif settings != LoadSettings():
        context.fail(f"put the flags of `{context.invoked_subcommand}` after its name")


def router(settings: RouterBenchSettings) -> None:
    """Measure how many tokens a router can stream, against simulated workers."""
    from baton.bench.router import run_router_bench

    _run(run_router_bench, settings)


def _run(benchmark: Callable[[Settings], None], settings: Settings) -> None:
    try:
        benchmark(settings)
    except BenchError as error:
        typer.echo(f"baton bench: {error}", err=True)
        raise typer.Exit(1) from None


# Typer reads the flags from the signature; `load` needs the context as well as its settings.
load.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [
        inspect.signature(load).parameters["context"],
        *inspect.signature(LoadSettings).parameters.values(),
    ]
)
load.__annotations__ |= LoadSettings.__annotations__
app.callback(invoke_without_command=True)(load)
app.command("router")(command(RouterBenchSettings, router))
