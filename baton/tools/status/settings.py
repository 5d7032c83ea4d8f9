"""The flags of `baton status`."""

from dataclasses import dataclass
from typing import Annotated

from typer import Argument, Option


@dataclass(frozen=True)
class StatusSettings:
    url: Annotated[str, Argument(help="The router, as http://host:port.")]
    once: Annotated[
        bool, Option("--once", help="Print one snapshot, as when the output is no terminal.")
    ] = False
    json: Annotated[bool, Option("--json", help="Print one snapshot as JSON.")] = False
    admin_key: Annotated[
        str | None, Option(envvar="BATON_ADMIN_KEY", help="The router's --admin-key.")
    ] = None
