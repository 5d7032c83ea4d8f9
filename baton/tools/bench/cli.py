"""The `baton bench` commands. Each imports what it needs when it runs."""

from typing import Any

import typer

from baton.flags import CONTEXT, flags_of, with_flags, with_settings
from baton.tools.bench.routing import RoutingSettings, run_routing_bench
from baton.tools.bench.settings import (
    FitSettings,
    LoadSettings,
    RouterBenchSettings,
    TransferSettings,
)


def load(context: typer.Context, **flags: Any) -> None:
    """Measure an OpenAI-compatible server under load, or one part of Baton."""
    settings = LoadSettings(**flags)
    if context.invoked_subcommand is None:
        from baton.tools.bench.load import run_load

        run_load(settings)
    elif settings != LoadSettings():
        context.fail(f"put the flags of `{context.invoked_subcommand}` after its name")


app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.callback(invoke_without_command=True)(
    with_flags([CONTEXT, *flags_of(LoadSettings).values()], load)
)


@app.command()
@with_settings
def router(settings: RouterBenchSettings) -> None:
    """Measure how many tokens a router can stream, against simulated workers."""
    from baton.tools.bench.router import run_router_bench

    run_router_bench(settings)


@app.command()
@with_settings
def routing(settings: RoutingSettings) -> None:
    """Measure the router's CPU time per request, in large simulated fleets."""
    run_routing_bench(settings)


@app.command()
@with_settings
def transfer(settings: TransferSettings) -> None:
    """Measure how fast KV pages move, or with --url, how long a hand-off outlasts its prefill."""
    settings.check()
    if settings.url:
        from baton.tools.bench.tail import run_tail_bench

        run_tail_bench(settings)
    else:
        from baton.tools.bench.transfer import run_transfer_bench

        run_transfer_bench(settings)


@app.command()
@with_settings
def fit(settings: FitSettings) -> None:
    """Time the steps of a colocated worker, and write the costs that `baton plan` reads."""
    from baton.tools.bench.fit import run_fit

    run_fit(settings)


@app.command()
def scheduler() -> None:
    """Measure the engine's own time for a decode step, at two batch sizes."""
    from baton.tools.bench.scheduler import run_scheduler_bench

    run_scheduler_bench()
