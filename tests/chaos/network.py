"""A network namespace for each worker, all joined by a bridge on which the router sits."""

import os
import socket
import subprocess
import sys

ENTER = ["unshare", "--map-root-user", "--net"]
_NUMBER = os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")
"""Tests that run side by side may share a namespace, so each process has a bridge of its own."""
SUBNET, HUB = f"10.77.{_NUMBER}", f"hub{_NUMBER}"


def permitted():
    """Whether this machine lets us make namespaces and bridges, and has the programs for it."""
    probe = "ip link add name bridge type bridge && ip link add name one type veth && nsenter -V"
    try:
        return not subprocess.run([*ENTER, "sh", "-c", probe], capture_output=True).returncode
    except FileNotFoundError:
        return False


def run_again_in_a_namespace():
    """Replace this process with the same command, cut off from the machine's own network."""
    if not permitted():
        sys.exit("error: this needs `unshare`, `nsenter`, `ip`, and the right to make namespaces")
    os.execvpe(ENTER[0], [*ENTER, *sys.orig_argv], os.environ | {"BATON_CHAOS_INSIDE": "1"})


def inside():
    return "BATON_CHAOS_INSIDE" in os.environ


class Network:
    def __init__(self):
        if [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))]:
            raise RuntimeError("this is the machine's own network, which must not be changed")
        self._holders, self._ports = [], {}
        # Without an address of its own, a bridge takes the lowest of its ports'. A new machine
        # could change it, and the others would send to the old one for half a minute.
        _ip(f"link add name {HUB} address 02:00:00:00:00:01 type bridge")
        _ip("link set dev lo up", f"link set dev {HUB} up")
        _ip(f"address add {SUBNET}.1/24 dev {HUB}")

    def add(self, add_worker):
        """Call `add_worker` of a cluster, and give the worker a namespace and an address."""
        number = len(self._holders) + 2
        # It keeps the namespace through the worker's restarts, and ends when this process does.
        holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; read -r _"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        holder.stdout.readline()
        self._holders.append(holder)
        worker = add_worker(host=f"{SUBNET}.{number}")
        worker.launcher = ["nsenter", f"--target={holder.pid}", "--net"]
        port = self._ports[worker] = f"{HUB}port{number}"
        _ip(f"link add name {port} type veth peer name link netns {holder.pid}")
        _ip(f"link set dev {port} master {HUB} up")
        inner = "link set dev lo up", f"address add {SUBNET}.{number}/24 dev link"
        _ip(*inner, "link set dev link up", launcher=worker.launcher)
        return worker

    def connect(self, worker, connected):
        """Without the bridge its packets vanish, and neither end is told."""
        master = f"master {HUB}" if connected else "nomaster"
        _ip(f"link set dev {self._ports[worker]} {master}")
        if connected:  # Or a search for its address that is about to fail takes new callers along.
            _ip(f"neighbour flush dev {HUB}")

    def isolate(self, workers, isolated):
        """Isolated workers reach everyone but each other."""
        state = "on" if isolated else "off"
        _ip(*(f"link set dev {self._ports[w]} type bridge_slave isolated {state}" for w in workers))


def _ip(*commands, launcher=()):
    subprocess.run(
        [*launcher, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True
    )
