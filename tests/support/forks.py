"""Starts processes by forking one that has done their imports, which take nearly all of a start.

A fork is a process like any other: it parses its flags, loads its model and takes signals.
"""

import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from types import SimpleNamespace

from baton.up.process import Process

_servers = {}
_lock = threading.Lock()


class Forked(Process):
    """Like `python -m MODULE ARGUMENTS`, given `[MODULE, *ARGUMENTS]`.

    Only `BATON_*` variables may differ between forks of one server, as libraries read others early.
    """

    def _spawn(self, command, env, group):
        # torch sets the last when a test imports it, which would start every server a second time.
        ignored = "BATON_", "PYTEST_", "TORCHINDUCTOR_CACHE_DIR"
        shared = {k: v for k, v in env.items() if not k.startswith(ignored)}
        kind = "router" if command[1] == "router" else "worker"
        key = kind, frozenset(shared.items())
        with _lock:
            if key not in _servers:
                _servers[key] = _start_server(kind, shared)
        return _Child(_servers[key][0], [command, dict(env), group])


class _Child:
    """As much of `subprocess.Popen` as `Process` uses. Its parent reports its id and its end."""

    def __init__(self, server, order):
        output, childs_output = os.pipe()
        news, childs_news = os.pipe()
        socket.send_fds(server, [json.dumps(order).encode()], [childs_output, childs_news])
        os.close(childs_output)
        os.close(childs_news)
        self.stdout, self._news = os.fdopen(output, errors="replace"), os.fdopen(news)
        self.returncode, self._pid = None, None
        self._started, self._ended = threading.Event(), threading.Event()
        threading.Thread(target=self._follow, daemon=True).start()

    @property
    def pid(self):
        self._started.wait()
        assert self._pid, "the fork server has failed"
        return self._pid

    def wait(self, timeout=None):
        if not self._ended.wait(timeout):
            raise subprocess.TimeoutExpired("a fork", timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def _follow(self):
        with self._news:
            self._pid = int(self._news.readline() or 0)
            self._started.set()
            self.returncode = int(self._news.readline() or 1)
        self._ended.set()


def _start_server(kind, env):
    """It ends when this process does, by the closing of its input."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-m", __name__, kind]
        return ours, subprocess.Popen(command, env=env, stdin=theirs, process_group=0)


def _import_for(kind):
    import baton.cli

    if kind == "worker":
        import transformers.modeling_rope_utils
        import transformers.modeling_utils
        import transformers.models.auto.configuration_auto
        import transformers.models.llama.configuration_llama  # noqa: F401

        import baton.worker.process  # noqa: F401
    else:
        import router.serve
        import router.text.tokenizer

        router.text.tokenizer.import_transformers()


def _serve():
    """Returns only in a fork, with the command that it is to run."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    orders = socket.socket(fileno=os.dup(0))
    while True:
        order, descriptors, *_ = socket.recv_fds(orders, 1 << 18, 2)
        if not order:
            os._exit(0)
        if not os.fork():
            orders.close()
            return _fork_and_watch(*json.loads(order), *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _fork_and_watch(command, env, group, output, news):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if pid := os.fork():
        os.close(output)
        with suppress(OSError):
            os.write(news, b"%d\n" % pid)
            os.write(news, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    try:
        os.setpgid(0, group)
    except PermissionError:  # The group was killed while the server was importing.
        os.kill(os.getpid(), signal.SIGKILL)
    for source, target in (os.open(os.devnull, os.O_RDONLY), 0), (output, 1), (output, 2):
        os.dup2(source, target)
    os.close(news)
    os.environ.update(env)
    return command


class _Rank:
    """A worker's further rank. It is forked before the worker has threads or sockets."""

    def __init__(self, earlier):
        assignment, ours = os.pipe()
        self.stdin, self.pid = os.fdopen(ours, "wb"), os.fork()
        if not self.pid:
            os.dup2(assignment, 0)
            for rank in *earlier, self:
                rank.stdin.close()
        os.close(assignment)

    def wait(self):
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def _fork_ranks(command):
    """Returns what this process is to run: the command, or in each new fork a rank."""
    flags = dict(word.split("=", 1) for word in command if word.startswith("--") and "=" in word)
    tp, pp, hosts = (int(flags.get(name, 1)) for name in ("--tp-size", "--pp-size", "--nnodes"))
    ranks = []
    for _ in range(tp * pp // max(hosts, 1) - 1):
        ranks.append(_Rank(ranks))
        if not ranks[-1].pid:
            if not sys.stdin.buffer.peek(1):
                os._exit(0)  # The worker has refused its flags, and sent no assignment.
            return ["baton.worker"]
    if ranks:
        from baton.worker.ranks import start

        start.subprocess = SimpleNamespace(PIPE=None, Popen=lambda *_, **__: ranks.pop(0))
    return command


if __name__ == "__main__":
    import gc

    gc.disable()  # Imports leave little garbage, and looking for it takes a tenth of their time.
    _import_for(sys.argv[1])
    gc.freeze()  # Or each fork's first collection would copy every page.
    gc.enable()
    sys.argv = _fork_ranks(_serve())
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
