"""The `baton bench` commands. Each imports what it needs when it runs."""

import inspect
from collections.abc import Callable
from typing import Any

import typer

from baton.flags import flags_of, set_flags
from baton.tools.bench.routing import RoutingSettings, run_routing_bench
from baton.tools.bench.settings import (
    FitSettings,
    LoadSettings,
    RouterBenchSettings,
    TransferSettings,
)

Command = Callable[..., None]

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def _with_flags(settings: type) -> Callable[[Command], Command]:
    """Gives a command one flag for each field of `settings`, passed in its `**flags`."""

    def decorate(function: Command) -> Command:
        *own, _ = inspect.signature(function).parameters.values()
        set_flags(function, [*own, *flags_of(settings).values()])
        return function

    return decorate


@app.callback(invoke_without_command=True)
@_with_flags(LoadSettings)
def load(context: typer.Context, **flags: Any) -> None:
    """Measure an OpenAI-compatible server under load, or one part of Baton."""
    settings = LoadSettings(**flags)
    if context.invoked_subcommand is None:
        from baton.tools.bench.load import run_load

        run_load(settings)
    elif settings != LoadSettings():
        context.fail(f"put the flags of `{context.invoked_subcommand}` after its name")


@app.command()
@_with_flags(RouterBenchSettings)
def router(**flags: Any) -> None:
    """Measure how many tokens a router can stream, against simulated workers."""
    from baton.tools.bench.router import run_router_bench

    run_router_bench(RouterBenchSettings(**flags))


@app.command()
@_with_flags(RoutingSettings)
def routing(**flags: Any) -> None:
    """Measure the router's CPU time per request, in large simulated fleets."""
    run_routing_bench(RoutingSettings(**flags))


@app.command()
@_with_flags(TransferSettings)
def transfer(**flags: Any) -> None:
    """Measure how fast KV pages move, or with --url, how long a hand-off outlasts its prefill."""
    settings = TransferSettings(**flags)
    settings.check()
    if settings.url:
        from baton.tools.bench.tail import run_tail_bench

        run_tail_bench(settings)
    else:
        from baton.tools.bench.transfer import run_transfer_bench

        run_transfer_bench(settings)


@app.command()
@_with_flags(FitSettings)
def fit(**flags: Any) -> None:
    """Time the steps of a colocated worker, and write the costs that `baton plan` reads."""
    from baton.tools.bench.fit import run_fit

    run_fit(FitSettings(**flags))


@app.command()
def scheduler() -> None:
    """Measure the engine's own time for a decode step, at two batch sizes."""
    from baton.tools.bench.scheduler import run_scheduler_bench

    run_scheduler_bench()
