"""Checks grammars before any worker sees them, in other processes, and remembers the verdicts."""

import asyncio
import signal
import subprocess
import sys
import weakref
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection

import msgspec

from router.text import compiler
from router.text.chat import BadField
from router.text.compiler import CPU_SECONDS, Grammar, Setup, Verdict

COMPILERS = 4
"""So that a few slow grammars hold up no other. Each is started when it is first needed."""
KEPT_COMPILERS = 2
CACHED_GRAMMARS = 1024
CACHED_CHARACTERS = 16 << 20
_LONGEST_PROBLEM = 500


class CompilerLost(Exception):
    """A compiler did not start or was killed. The grammar may be fine."""


class GrammarChecker:
    """To be used from one event loop at a time."""

    def __init__(
        self, tokenizer_json: bytes, end_tokens: tuple[int, ...], cpu_seconds: float = CPU_SECONDS
    ) -> None:
        self._setup = Setup(tokenizer_json, end_tokens, cpu_seconds)
        self._threads = ThreadPoolExecutor(COMPILERS, "grammar")
        self._idle: list[_Compiler] = []
        self._verdicts: OrderedDict[Grammar, Future[Verdict]] = OrderedDict()
        self._characters = 0
        self._tokenizer_problem = ""

    async def compile(self, grammar: Grammar) -> str:
        """The grammar as `Sampling` takes it. Raises BadField or CompilerLost."""
        future = self._verdict(grammar)
        if not future.done():
            # Other requests may be waiting for the same verdict.
            await asyncio.shield(asyncio.wrap_future(future))
        verdict = future.result()
        if not verdict.problem:
            return verdict.compiled
        field = grammar.parts[verdict.part or 0].field
        if verdict.part is None and len(grammar.parts) > 1:
            field = "tools"
        raise BadField(field, f"{field} cannot be enforced: {verdict.problem[:_LONGEST_PROBLEM]}")

    def _verdict(self, grammar: Grammar) -> Future[Verdict]:
        future = self._verdicts.get(grammar)
        if future is None:
            self._characters += _size(grammar)
        if future is None or (future.done() and future.exception()):
            future = self._verdicts[grammar] = self._threads.submit(self._judge, grammar)
        self._verdicts.move_to_end(grammar)
        while len(self._verdicts) > CACHED_GRAMMARS or self._characters > CACHED_CHARACTERS:
            self._characters -= _size(self._verdicts.popitem(last=False)[0])
        return future

    def _judge(self, grammar: Grammar) -> Verdict:
        try:
            process = self._take_idle() or self._start()
        except (EOFError, OSError) as error:
            raise CompilerLost(f"the grammar compiler did not start: {error!r}") from None
        if process is None:
            return Verdict(problem=self._tokenizer_problem)
        try:
            verdict = msgspec.msgpack.decode(process.ask(grammar), type=Verdict)
        except (EOFError, OSError):
            return self._explain(process.exit_status())
        if len(self._idle) < KEPT_COMPILERS:
            self._idle.append(process)
        return verdict

    def _take_idle(self) -> "_Compiler | None":
        with suppress(IndexError):
            while not (process := self._idle.pop()).is_alive():
                pass
            return process
        return None

    def _start(self) -> "_Compiler | None":
        if not self._tokenizer_problem:
            process = _Compiler()
            if not (problem := process.ask(self._setup)):
                return process
            self._tokenizer_problem = (
                f"llguidance cannot use this model's tokenizer: {problem.decode()}"
            )
        return None

    def _explain(self, status: int) -> Verdict:
        if status == -signal.SIGPROF:
            seconds = self._setup.cpu_seconds
            return Verdict(problem=f"it takes more than {seconds:g} s to compile: simplify it")
        if status in (-signal.SIGKILL, -signal.SIGTERM):
            raise CompilerLost("the grammar compiler was killed: send the request again")
        return Verdict(problem="it is too large or too deeply nested to compile: simplify it")


class _Compiler:
    """The process ends when this object is dropped, or the router dies."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", compiler.__file__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                process_group=0,  # Ctrl-C is for the router, which still has requests to finish.
            )
        weakref.finalize(self, _stop, self._process, self._connection)

    def ask(self, question: msgspec.Struct) -> bytes:
        self._connection.send_bytes(msgspec.msgpack.encode(question))
        return self._connection.recv_bytes()

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def exit_status(self) -> int:
        return self._process.wait()


def _stop(process: "subprocess.Popen[bytes]", connection: Connection) -> None:
    connection.close()
    process.kill()
    process.wait()


def _size(grammar: Grammar) -> int:
    return len(grammar.frame or "") + sum(len(part.source) for part in grammar.parts)
