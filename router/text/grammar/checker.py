"""Checks grammars before any worker sees them, in other processes, and remembers the verdicts."""

import asyncio
import os
import subprocess
import sys
import weakref
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection

import msgspec

from common.wire.vocabulary import added_tokens
from router.text.chat import BadField
from router.text.grammar import compiler
from router.text.grammar.compiler import CompilerResult, CompilerTask, CutOutput, Grammar

QUICK_COMPILERS = 2
QUICK_CPU_SECONDS = 0.2
"""A grammar that takes longer starts again in a queue for slow ones, and lets the others pass."""
CPU_SECONDS = 3.0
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
        self.special_texts = frozenset(t.content for t in added_tokens(tokenizer_json) if t.special)
        """Of the tokens that are no text to a grammar."""
        self._tokenizer_json = tokenizer_json
        self._cpu_seconds = cpu_seconds
        self._quick = ThreadPoolExecutor(QUICK_COMPILERS, "grammar")
        self._slow = ThreadPoolExecutor(1, "slow-grammar")
        self._idle: list[_CompilerProcess] = []
        self._verdicts: OrderedDict[Grammar, Future[CompilerResult]] = OrderedDict()
        self._characters = 0
        self._tokenizer_problem = ""

    async def compile(self, grammar: Grammar) -> str:
        """The grammar as `Sampling` takes it. Raises BadField or CompilerLost."""
        future = self._verdict(grammar)
        if not future.done():
            # Other requests may be waiting for the same verdict.
            await asyncio.shield(asyncio.wrap_future(future))
        result = future.result()
        if not result.problem:
            return result.compiled
        field = grammar.parts[result.part or 0].field
        if result.part is None and len(grammar.parts) > 1:
            field = "tools"
        raise BadField(field, f"{field} cannot be enforced: {result.problem[:_LONGEST_PROBLEM]}")

    async def is_whole(self, output: CutOutput) -> bool:
        """Whether it satisfies its grammar. Raises CompilerLost."""
        future: Future[CompilerResult] = Future()
        self._quick.submit(self._settle, future, output, QUICK_CPU_SECONDS)
        return not (await asyncio.shield(asyncio.wrap_future(future))).problem

    def _verdict(self, grammar: Grammar) -> Future[CompilerResult]:
        future = self._verdicts.get(grammar)
        if future is None:
            self._characters += _size(grammar)
        if future is None or (future.done() and future.exception()):
            future = self._verdicts[grammar] = Future()
            self._quick.submit(self._settle, future, grammar, QUICK_CPU_SECONDS)
        self._verdicts.move_to_end(grammar)
        while len(self._verdicts) > CACHED_GRAMMARS or self._characters > CACHED_CHARACTERS:
            self._characters -= _size(self._verdicts.popitem(last=False)[0])
        return future

    def _settle(
        self, future: Future[CompilerResult], subject: Grammar | CutOutput, cpu_seconds: float
    ) -> None:
        try:
            result = self._judge(CompilerTask(subject, cpu_seconds))
        except Exception as error:  # Whatever it is, those who wait must hear of it.
            problem = f"the grammar compiler was lost ({error!r}): send the request again"
            future.set_exception(CompilerLost(problem))
            return
        if result.out_of_time and cpu_seconds < self._cpu_seconds:
            self._slow.submit(self._settle, future, subject, self._cpu_seconds)
        else:
            future.set_result(result)

    def _judge(self, task: CompilerTask) -> CompilerResult:
        process = self._take_idle() or self._start()
        if process is None:
            return CompilerResult(problem=self._tokenizer_problem)
        result = msgspec.msgpack.decode(
            process.ask(msgspec.msgpack.encode(task)), type=CompilerResult
        )
        self._idle.append(process)
        return result

    def _take_idle(self) -> "_CompilerProcess | None":
        with suppress(IndexError):
            while not (process := self._idle.pop()).is_alive():
                pass
            return process
        return None

    def _start(self) -> "_CompilerProcess | None":
        if not self._tokenizer_problem:
            process = _CompilerProcess()
            if not (problem := process.ask(self._tokenizer_json)):
                return process
            self._tokenizer_problem = (
                f"llguidance cannot use this model's tokenizer: {problem.decode()}"
            )
        return None


class _CompilerProcess:
    """The process ends when this object is dropped, or the router dies."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", compiler.__file__],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                process_group=0,  # Ctrl-C is for the router, which still has requests to finish.
            )
        weakref.finalize(self, _stop, self._process, self._connection)

    def ask(self, task: bytes) -> bytes:
        self._connection.send_bytes(task)
        return self._connection.recv_bytes()

    def is_alive(self) -> bool:
        return self._process.poll() is None


def _stop(process: "subprocess.Popen[bytes]", connection: Connection) -> None:
    connection.close()
    process.kill()
    process.wait()


def _size(grammar: Grammar) -> int:
    return len(grammar.frame or "") + sum(len(part.source) for part in grammar.parts)
