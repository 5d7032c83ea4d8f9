"""A snapshot as a person reads it."""

from rich.console import Group
from rich.table import Table
from rich.text import Text

from baton.tools.status.snapshot import Entry, Snapshot
from router.core.balance import SATURATED


def verdict(snapshot: Snapshot) -> Text:
    if not snapshot.roles["decode"].ready:
        return Text("No decode worker is ready, so requests wait.", "bold red")
    if (prefill := snapshot.roles["prefill"]).workers and not prefill.ready:
        return Text("No prefill worker is ready, so decode workers compute prompts.", "bold red")
    if role := snapshot.bottleneck:
        return Text(f"The bottleneck is {role}: add a {role} worker.", "bold yellow")
    return Text(f"No bottleneck: no role's load reaches {SATURATED:.0%}.", "bold green")


def render(snapshot: Snapshot) -> Group:
    summary = [
        f"{role}: {its.ready} of {its.workers} ready"
        + ("" if its.load is None else f", load {its.load:.0%}")
        for role, its in snapshot.roles.items()
    ]
    summary.append(f"requests: {snapshot.requests_open} open, {snapshot.requests_queued} queued")
    table = Table(box=None, pad_edge=False)
    for name in "Worker", "Role", "State":
        table.add_column(name, overflow="fold")
    for name in "Load", "Requests", "KV used", "KV tokens":
        table.add_column(name, justify="right")
    for worker in snapshot.workers:
        table.add_row(*map(plain, _cells(worker)), style=None if worker.ready else "red")
    problems = [plain(f"{w.address}: {w.problem}") for w in snapshot.workers if w.problem]
    return Group(verdict(snapshot), *map(Text, summary), Text(), table, *problems)


def plain(text: str) -> Text:
    """What a server said is neither markup nor a command to the terminal."""
    return Text("".join(c if c.isprintable() else " " for c in text))


def _cells(worker: Entry) -> list[str]:
    cells = [worker.address, worker.role, worker.state]
    if total := worker.kv_tokens_total:
        requests = worker.requests + worker.other_routers_requests
        used = worker.kv_tokens_used / total
        cells += [f"{worker.load:.0%}", f"{requests:,}", f"{used:.0%}", f"{total:,}"]
    return cells
