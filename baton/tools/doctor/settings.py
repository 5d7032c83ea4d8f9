"""The flags of `baton doctor`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

Extra = Literal["cpu", "cuda"]
"""What a worker runs on, and the name of the packages for that."""


@dataclass(frozen=True)
class DoctorSettings:
    device: Annotated[
        Literal["auto", "cpu", "cuda", "none"],
        Option(help="What workers will run on here. none: only a router. auto: what is installed."),
    ] = "auto"
    transport: Annotated[
        Literal["auto", "rdma", "ipc", "tcp"], Option(help="As workers here will be given it.")
    ] = "auto"
    ib_device: Annotated[str | None, Option(help="As workers here will be given it.")] = None
    peer: Annotated[
        list[str] | None, Option(help="A worker's HTTP address, host:port, to reach. Repeats.")
    ] = None
    secret_file: Annotated[
        Path | None,
        Option(exists=True, dir_okay=False, help="The cluster secret. Default: $BATON_SECRET."),
    ] = None
    timeout: Annotated[
        float, Option(min=0.1, max=3600, help="Seconds for each program and each import.")
    ] = 60.0
    peer_timeout: Annotated[
        float, Option(min=0.1, max=3600, help="Seconds for each of a peer's answers.")
    ] = 5.0
    json: Annotated[bool, Option("--json", help="Print JSON in place of the table.")] = False
    tp_size: Annotated[int, Option(min=1, help="As workers here will be given it.")] = 1
    nnodes: Annotated[int, Option(min=1, help="As workers here will be given it.")] = 1
