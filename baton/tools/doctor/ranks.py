"""What a worker of several ranks needs: torch's collectives, and a GPU for each rank here."""

from baton.tools.doctor.finding import Finding, Findings
from baton.tools.doctor.host import Host, ProbeFailed
from baton.tools.doctor.pins import install_command
from baton.tools.doctor.settings import DoctorSettings, Extra


def check_ranks(host: Host, extra: Extra, settings: DoctorSettings) -> Findings:
    if settings.tp_size == 1:
        return
    backend = "nccl" if extra == "cuda" else "gloo"
    remedy = f"pip uninstall torch && {install_command(extra)}"
    try:
        facts = host.probe("collectives", backend)
    except ProbeFailed as why:
        yield Finding(backend, "fail", f"the import of torch.distributed {why}", remedy)
        return
    if facts["built"]:
        yield Finding(backend, "ok", "torch is built with it")
    else:
        yield Finding(backend, "fail", "torch is built without it, and ranks need it", remedy)
    if extra == "cpu":
        return
    here = settings.tp_size // settings.nnodes
    detail = f"{here} on this host, and visible GPUs: {facts['gpus']}"
    if facts["gpus"] >= here:
        yield Finding("ranks", "ok", detail)
    else:
        remedy = "make a GPU visible for each, or spread them over more hosts with --nnodes"
        yield Finding("ranks", "fail", detail, remedy)
