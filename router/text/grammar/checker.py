"""Compiles each grammar in another process before any worker sees it, and caches the result."""

import asyncio
import os
import subprocess
import sys
import weakref
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection

import msgspec

from common.wire.vocabulary import added_tokens
from router.errors import BadField, Unavailable
from router.text.grammar import compiler
from router.text.grammar.compiler import CompilerResult, CompilerTask, CutOutput, Grammar

QUICK_COMPILERS = 2
QUICK_CPU_SECONDS = 0.2
"""A grammar that takes longer starts again in the slow queue, so it holds up no quick one."""
CPU_SECONDS = 3.0
CACHED_GRAMMARS = 1024
CACHED_CHARACTERS = 64 << 20
_LONGEST_PROBLEM = 500


class GrammarChecker:
    """To be used from one event loop at a time."""

    def __init__(self, tokenizer_json: bytes, cpu_seconds: float = CPU_SECONDS) -> None:
        self.special_texts = frozenset(t.content for t in added_tokens(tokenizer_json) if t.special)
        """The special tokens, which a grammar never accepts as text."""
        self._tokenizer_json = tokenizer_json
        self._cpu_seconds = cpu_seconds
        self._quick = ThreadPoolExecutor(QUICK_COMPILERS, "grammar")
        self._slow = ThreadPoolExecutor(1, "slow-grammar")
        self._idle: list[_CompilerProcess] = []
        self._compiling: dict[Grammar, asyncio.Task[CompilerResult]] = {}
        self._cache: OrderedDict[Grammar, CompilerResult] = OrderedDict()
        self._characters = 0

    async def compile(self, grammar: Grammar) -> str:
        """The grammar as `Sampling` takes it. Raises BadField or Unavailable."""
        if result := self._cache.get(grammar):
            self._cache.move_to_end(grammar)
        else:
            if grammar not in self._compiling:
                self._compiling[grammar] = asyncio.create_task(self._compile_into_cache(grammar))
            # Other requests may be waiting for the same result.
            result = await asyncio.shield(self._compiling[grammar])
        if not result.problem:
            return result.compiled
        field = grammar.parts[result.part or 0].field
        if result.part is None and len(grammar.parts) > 1:
            field = "tools"
        raise BadField(field, f"{field} cannot be enforced: {result.problem[:_LONGEST_PROBLEM]}")

    async def is_whole(self, output: CutOutput) -> bool:
        """Whether the output satisfies its grammar. Raises Unavailable."""
        return not (await self._run(output)).problem

    async def _compile_into_cache(self, grammar: Grammar) -> CompilerResult:
        try:
            result = self._cache[grammar] = await self._run(grammar)
        finally:
            del self._compiling[grammar]
        self._characters += _size(grammar, result)
        while len(self._cache) > CACHED_GRAMMARS or self._characters > CACHED_CHARACTERS:
            self._characters -= _size(*self._cache.popitem(last=False))
        return result

    async def _run(self, subject: Grammar | CutOutput) -> CompilerResult:
        run = asyncio.get_running_loop().run_in_executor
        result = await run(self._quick, self._ask, CompilerTask(subject, QUICK_CPU_SECONDS))
        if result.out_of_time:
            result = await run(self._slow, self._ask, CompilerTask(subject, self._cpu_seconds))
        return result

    def _ask(self, task: CompilerTask) -> CompilerResult:
        try:
            process = self._take_idle() or _CompilerProcess(self._tokenizer_json)
            result = process.ask(task)
        except (EOFError, OSError) as error:
            problem = f"the grammar compiler was lost ({error!r}): send the request again"
            raise Unavailable(problem) from None
        self._idle.append(process)
        return result

    def _take_idle(self) -> "_CompilerProcess | None":
        with suppress(IndexError):
            while not (process := self._idle.pop()).is_alive():
                pass
            return process
        return None


class _CompilerProcess:
    """The process ends when this object is dropped, or the router dies."""

    def __init__(self, tokenizer_json: bytes) -> None:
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
        self._connection.send_bytes(tokenizer_json)

    def ask(self, task: CompilerTask) -> CompilerResult:
        self._connection.send_bytes(msgspec.msgpack.encode(task))
        return msgspec.msgpack.decode(self._connection.recv_bytes(), type=CompilerResult)

    def is_alive(self) -> bool:
        return self._process.poll() is None


def _stop(process: "subprocess.Popen[bytes]", connection: Connection) -> None:
    connection.close()
    process.kill()
    process.wait()


def _size(grammar: Grammar, result: CompilerResult) -> int:
    """A short schema can compile to megabytes, so the result counts too."""
    sources = sum(len(part.source) for part in grammar.parts)
    return len(grammar.frame or "") + sources + len(result.compiled) + len(result.problem)
