"""A process that compiles grammars, to find out whether a worker could.

llguidance takes minutes over some grammars and overflows its stack on others, which no thread
would survive. Here either ends only a fork that was made for the one grammar.
This module is run as a file, so it imports no other of the router's.
"""

import os
import re
import resource
import signal
import threading
from multiprocessing.connection import Connection
from typing import Literal, NoReturn

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

MEMORY_BYTES = 4 << 30
STACK_BYTES = 1 << 20
"""Less than any thread of a worker has."""

_POSITION = re.compile(r"^(at )?\d+\(\d+\): ")
_EXCERPT = re.compile(r"\n +\d+ \| .*", re.DOTALL)
_SAMPLING_OPTION = re.compile(r"^[ \t]*[\w?!-]+ *\[[^\]\n]*\b(temperature|stop) *=", re.MULTILINE)


class Part(msgspec.Struct, frozen=True):
    field: str
    kind: Literal["json", "lark", "grammar"]
    """A `grammar` is the client's own, in Lark or GBNF."""
    source: str


class Grammar(msgspec.Struct, frozen=True):
    """Not checked yet, and so not fit for a worker."""

    frame: str | None
    """Lark that refers to `@part0` and so on. None if the only part is the whole grammar."""
    parts: tuple[Part, ...]


class Setup(msgspec.Struct):
    tokenizer_json: bytes
    end_tokens: tuple[int, ...]


class Question(msgspec.Struct):
    grammar: Grammar
    cpu_seconds: float


class Verdict(msgspec.Struct):
    compiled: str = ""
    problem: str = ""
    part: int | None = None
    """The one that has the problem, if it is not the whole."""
    out_of_time: bool = False


def judge(grammar: Grammar, tokenizer: LLTokenizer) -> Verdict:
    entries = []
    for index, part in enumerate(grammar.parts):
        try:
            entries.append({"name": f"part{index}", **_entry(part)})
        except Exception as error:  # The GBNF converter raises plain Exceptions.
            return Verdict(problem=str(error), part=index)
    frame: list[dict[str, object]] = [{"lark_grammar": grammar.frame}] if grammar.frame else []
    # Each part is tried alone too, since a first mask shows only what can come first.
    for index, entry in enumerate(entries):
        if problem := _problem(_encode([entry]), tokenizer):
            if grammar.parts[index].kind != "grammar":  # The client never saw these lines.
                problem = _EXCERPT.sub("", _POSITION.sub("", problem))
            return Verdict(problem=problem, part=index)
    compiled = _encode([*frame, *entries])
    problem = _problem(compiled, tokenizer) if frame else ""
    return Verdict(problem=_EXCERPT.sub("", problem)) if problem else Verdict(compiled)


def _entry(part: Part) -> dict[str, object]:
    if part.kind == "json":
        return {"json_schema": msgspec.Raw(part.source)}
    lark = any_to_lark(part.source) if part.kind == "grammar" else part.source
    if option := _SAMPLING_OPTION.search(lark):
        raise ValueError(f"a rule cannot set {option[1]}")
    return {"lark_grammar": lark}


def _encode(entries: list[dict[str, object]]) -> str:
    return msgspec.json.encode({"grammars": entries}).decode()


def _problem(compiled: str, tokenizer: LLTokenizer) -> str:
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(tokenizer, compiled, log_level=0, limits=limits)
    if not matcher.is_error():
        matcher.compute_bitmask()
    problem = matcher.get_error().strip()
    return "no text satisfies it" if problem.startswith("NoExtension") else problem


def _serve(router: Connection) -> None:
    setup = msgspec.msgpack.decode(router.recv_bytes(), type=Setup)
    try:
        ends = list(setup.end_tokens) or None
        tokenizer = LLTokenizer(setup.tokenizer_json.decode(), eos_token=ends)
    except ValueError as error:
        router.send_bytes(str(error).encode())
        return
    router.send_bytes(b"")
    while True:
        question = msgspec.msgpack.decode(router.recv_bytes(), type=Question)
        if not (fork := os.fork()):
            _answer(question, tokenizer, router)
        status = os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])
        if status in (-signal.SIGKILL, -signal.SIGTERM):
            return  # That says nothing about the grammar.
        if status:
            router.send_bytes(msgspec.msgpack.encode(_explain(status, question.cpu_seconds)))


def _answer(question: Question, tokenizer: LLTokenizer, router: Connection) -> NoReturn:
    try:
        signal.setitimer(signal.ITIMER_PROF, question.cpu_seconds)  # Its signal ends the fork.
        verdict = judge(question.grammar, tokenizer)
        signal.setitimer(signal.ITIMER_PROF, 0)
        router.send_bytes(msgspec.msgpack.encode(verdict))
        os._exit(0)
    finally:
        os._exit(1)


def _explain(status: int, seconds: float) -> Verdict:
    if status == -signal.SIGPROF:
        problem = f"it takes more than {seconds:g} s to compile: simplify it"
        return Verdict(problem=problem, out_of_time=True)
    return Verdict(problem="it is too large or too deeply nested to compile: simplify it")


def _main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if resource.getrlimit(resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_serve, args=[Connection(0)]).start()


if __name__ == "__main__":
    _main()
