"""The commands. Each imports what it needs when it runs, so that the router needs no torch."""

import typer

from baton.flags import command
from common.worker.settings import WorkerSettings

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def prefill_node(settings: WorkerSettings) -> None:
    """Run a worker that computes prompts."""
    from baton.worker import run_worker

    run_worker("prefill", settings)


def decode_node(settings: WorkerSettings) -> None:
    """Run a worker that generates tokens."""
    from baton.worker import run_worker

    run_worker("decode", settings)


app.command("prefill-node")(command(WorkerSettings, prefill_node))
app.command("decode-node")(command(WorkerSettings, decode_node))
