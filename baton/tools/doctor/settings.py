"""The flags of `baton doctor`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from typer import Option

from common.settings import SecretFile

Extra = Literal["cpu", "cuda"]
"""A worker's device, which is also the name of the pip extra that installs its packages."""


@dataclass(frozen=True)
class DoctorSettings:
    device: Annotated[
        Literal["auto", "cpu", "cuda", "none"],
        Option(help="The workers' device. none: check for a router. auto: by what is installed."),
    ] = "auto"
    transport: Annotated[
        Literal["auto", "rdma", "ipc", "tcp"], Option(help="The workers' KV transport.")
    ] = "auto"
    ib_device: Annotated[str | None, Option(help="The workers' RDMA NICs, comma-separated.")] = None
    peer: Annotated[
        list[str] | None,
        Option(help="Also check the way to this worker, host:port. Repeatable."),
    ] = None
    secret_file: SecretFile = None
    timeout: Annotated[
        float, Option(min=0.1, max=3600, help="Seconds allowed for each program and import.")
    ] = 60.0
    peer_timeout: Annotated[
        float, Option(min=0.1, max=3600, help="Seconds allowed for each answer from a peer.")
    ] = 5.0
    json: Annotated[bool, Option("--json", help="Print JSON in place of the table.")] = False
    tp_size: Annotated[int, Option(min=1, help="The ranks of each worker.")] = 1
    nnodes: Annotated[int, Option(min=1, help="The hosts of each worker.")] = 1
