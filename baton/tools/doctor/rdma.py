"""RDMA NICs, and what registering a KV pool with one needs."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from baton.tools.doctor.finding import Finding, Findings, Status
from baton.tools.doctor.host import Host
from baton.tools.doctor.settings import DoctorSettings, Extra
from kvtransfer.mooncake import Transport

_CAP_IPC_LOCK = 14
_NICS, _VERBS, _DEVICES = "sys/class/infiniband", "sys/class/infiniband_verbs", "dev/infiniband"
_EXPOSE = (
    "load the module ib_uverbs. In a container, pass /dev/infiniband in: docker run --device, or "
    "an RDMA device plugin"
)


@dataclass(frozen=True)
class _Nic:
    name: str
    detail: str
    remedy: str | None = None
    """None if the NIC can be used."""
    exposed: bool = True
    """Whether this container has its device file."""


def transport_here(host: Host, settings: DoctorSettings) -> Transport:
    """What a worker with these flags would try to use."""
    if settings.transport != "auto":
        return settings.transport
    return "rdma" if settings.ib_device or (_names(host) and _has_verbs(host)) else "tcp"


def check_rdma(host: Host, extra: Extra, settings: DoctorSettings) -> Findings:
    transport = transport_here(host, settings)
    if transport != "rdma":
        yield _without_rdma(host, extra, settings)
        yield Finding("memlock", "skip", f"the limit does not matter to {transport}")
        return
    if _names(host) and _has_verbs(host):
        yield from _nics(host, settings.ib_device.split(",") if settings.ib_device else [])
    else:
        yield _no_nic(host, "fail", "")
    if extra == "cuda":
        yield _gpu_direct(host)
    yield _memlock(host)


def _names(host: Host) -> list[str]:
    return sorted(path.name for path in (host.root / _NICS).glob("*"))


def _has_verbs(host: Host) -> bool:
    return any((host.root / _DEVICES).glob("uverbs*"))


def _without_rdma(host: Host, extra: Extra, settings: DoctorSettings) -> Finding:
    if settings.ib_device:
        detail = f"--ib-device does not go with --transport {settings.transport}"
        return Finding("rdma", "fail", detail, "leave one of them out")
    if settings.transport == "ipc" and extra == "cpu":
        return Finding("rdma", "fail", "ipc moves GPU memory only", "use --transport tcp")
    if settings.transport != "auto":
        return Finding("rdma", "skip", f"not used with --transport {settings.transport}")
    if extra == "cpu":
        return Finding("rdma", "skip", "no NIC to use: KV pages will move over TCP")
    return _no_nic(
        host, "warn", ": over TCP, a transfer takes several times as long as its prefill"
    )


def _no_nic(host: Host, status: Status, effect: str) -> Finding:
    if names := _names(host):
        detail = f"/{_DEVICES} has no device for {', '.join(names)}{effect}"
        return Finding("rdma", status, detail, _EXPOSE)
    remedy = "add a NIC or load its driver. Workers on one host can use --transport ipc"
    return Finding("rdma", status, f"no RDMA NIC{effect}", remedy)


def _nics(host: Host, chosen: list[str]) -> Findings:
    names = _names(host)
    for name in chosen:
        if name not in names:
            remedy = f"give --ib-device some of {','.join(names)}"
            yield Finding(f"rdma {name}", "fail", "there is no such NIC", remedy)
    nics = [_read_nic(host, name) for name in names if name in chosen or not chosen]
    usable = ",".join(nic.name for nic in nics if not nic.remedy)
    for nic in nics:
        check = f"rdma {nic.name}"
        if not nic.remedy:
            yield Finding(check, "ok", nic.detail)
        elif chosen or not usable:
            yield Finding(check, "fail", nic.detail, f"{nic.remedy}. Or use --transport tcp")
        elif nic.exposed:
            yield Finding(check, "warn", nic.detail, f"{nic.remedy}. Or use --ib-device {usable}")
        else:  # A container's sysfs also shows the NICs that were given to others.
            yield Finding(check, "skip", nic.detail)


def _read_nic(host: Host, name: str) -> _Nic:
    verbs = [v.name for v in (host.root / _VERBS).glob("uverbs*") if _read(v / "ibdev") == name]
    if not verbs or not (device := host.root / _DEVICES / verbs[0]).exists():
        return _Nic(name, f"it has no device in /{_DEVICES}", _EXPOSE, exposed=False)
    try:
        # A container's device rules apply on opening, whatever the file's mode says.
        os.close(os.open(device, os.O_RDWR))
    except OSError as error:
        remedy = "let this user read and write it. In a container, pass it as a device"
        return _Nic(name, f"cannot open /{_DEVICES}/{device.name}: {error.strerror}", remedy)
    number = host.environ.get("MC_IB_PORT", "1")  # Mooncake uses this one port of each NIC.
    port = host.root / _NICS / name / "ports" / number
    state = _read(port / "state").rpartition(" ")[2] or "missing"
    if state == "ACTIVE":
        return _Nic(name, f"{_read(port / 'link_layer')}, {_read(port / 'rate')}")
    remedies = {"INIT": "start the fabric's subnet manager", "missing": "correct MC_IB_PORT"}
    remedy = remedies.get(state, "check its cable and its switch, and bring its interface up")
    return _Nic(name, f"port {number} is {state}", remedy)


def _gpu_direct(host: Host) -> Finding:
    if host.environ.get("WITH_NVIDIA_PEERMEM") == "0":
        return Finding("gpudirect", "skip", "through dma-buf, which only a transfer can check")
    for module in ("nvidia_peermem", "nv_peer_mem"):
        if (host.root / "sys/module" / module).exists():
            return Finding("gpudirect", "ok", f"{module} is loaded")
    detail = "nvidia_peermem is not loaded, so a NIC cannot register GPU memory"
    remedy = "sudo modprobe nvidia-peermem on the host, or set WITH_NVIDIA_PEERMEM=0 for dma-buf"
    return Finding("gpudirect", "fail", detail, remedy)


def _memlock(host: Host) -> Finding:
    process = host.root / "proc/self"
    limits = re.search(r"Max locked memory +(\w+) +(\w+)", _read(process / "limits"))
    if not limits:
        return Finding("memlock", "warn", "/proc does not tell the limit", "check `ulimit -l`")
    soft, hard = limits.groups()
    if soft == "unlimited":
        return Finding("memlock", "ok", "unlimited")
    detail = f"{int(soft) >> 10} KiB"
    if _may_lock(process):
        return Finding("memlock", "ok", f"{detail}, which the capability IPC_LOCK lifts")
    remedy = "run `ulimit -l unlimited` before the worker"
    if hard != "unlimited":
        remedy = (
            "set LimitMEMLOCK=infinity in systemd, --ulimit memlock=-1 in Docker, or the "
            "capability IPC_LOCK in Kubernetes, which counts only for root"
        )
    return Finding("memlock", "fail", f"{detail}, and rdma locks the whole KV pool", remedy)


def _may_lock(process: Path) -> bool:
    held = re.search(r"CapEff:\s+(\w+)", _read(process / "status"))
    # The capability has no effect in a user namespace, which shows as a smaller uid_map.
    outside = _read(process / "uid_map").split() in ([], ["0", "0", str(2**32 - 1)])
    return bool(held and int(held[1], 16) >> _CAP_IPC_LOCK & 1 and outside)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
