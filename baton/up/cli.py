"""The `baton up` command."""

from inspect import Parameter
from typing import Any

import typer

from baton.flags import command_with
from baton.up.settings import UpSettings, all_flags


def _up(context: typer.Context, **values: Any) -> None:
    from baton.up.cluster import run_cluster

    def typed(name: str) -> bool:
        # A value from the environment is inherited, which keeps keys out of process listings.
        source = context.get_parameter_source(name)
        return source is not None and source.name == "COMMANDLINE"

    run_cluster(UpSettings.split({name: values[name] for name in values if typed(name)}))


app = command_with(
    [Parameter("context", Parameter.KEYWORD_ONLY, annotation=typer.Context), *all_flags()],
    _up,
    "Run a router and its workers on this machine. --host and --port are the router's.",
)
