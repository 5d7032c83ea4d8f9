"""No grammar harms the process that asks about it, or holds up another."""

import asyncio
from contextlib import suppress

import psutil
import pytest

from router.errors import BadField, Unavailable
from router.text.chat import Constraint
from router.text.grammar import compiler
from router.text.grammar.checker import GrammarChecker
from router.text.grammar.writer import GrammarWriter
from tests.e2e.router.vocabularies import byte_level, word_level
from tests.support.cluster import running


def checker(family=byte_level, **limits):
    return GrammarChecker(family().to_str().encode(), **limits)


def grammar(kind, value):
    return GrammarWriter().write(Constraint(kind, value, "the_field"))


def compilers():
    """Those of earlier tests are among them, until a garbage collection ends them."""
    return set(running(compiler.__file__, psutil.Process().children()))


GOOD = grammar("regex", "a+")
SLOW = [grammar("grammar", "\n" * 1_000_000 + f'root ::= "{i}"') for i in range(4)]
"""llguidance takes quadratic time over blank lines, to tell GBNF from Lark."""
DEEP = grammar(
    "grammar",
    "start: r0\n" + "".join(f'r{i}: "a" r{i + 1}\n' for i in range(20_000)) + 'r20000: "a"',
)


def test_a_grammar_that_overflows_the_stack_is_refused():
    subject = checker()
    with pytest.raises(BadField, match=r"the_field .* too deeply nested"):
        asyncio.run(subject.compile(DEEP))
    assert "a+" in asyncio.run(subject.compile(GOOD))


def test_the_deepest_schema_that_a_request_can_hold_is_not():
    schema = {"type": "null"}
    for _ in range(64):
        schema = {"type": "array", "items": schema}
    compiled = asyncio.run(checker().compile(grammar("json_schema", schema)))
    assert compiled.count("CLOSE_ARRAY\\n") == 64


def test_slow_grammars_are_given_up_and_others_pass_them():
    subject = checker(cpu_seconds=0.6)

    async def race():
        slow = asyncio.gather(*map(subject.compile, SLOW), return_exceptions=True)
        await asyncio.sleep(0)
        await subject.compile(GOOD)
        assert not slow.done()
        return await slow

    refusal = "the_field cannot be enforced: it takes more than 0.6 s to compile: simplify it"
    assert [str(error) for error in asyncio.run(race())] == [refusal] * len(SLOW)


def test_a_compiler_that_is_killed_at_work_is_not_held_against_the_grammar():
    subject, before = checker(cpu_seconds=1), compilers()

    async def kill_the_fork():
        task = asyncio.create_task(subject.compile(SLOW[0]))
        while not task.done():
            with suppress(psutil.NoSuchProcess):
                for fork in [fork for own in compilers() - before for fork in own.children()]:
                    fork.kill()
            await asyncio.sleep(0.01)
        await task

    with pytest.raises(Unavailable):
        asyncio.run(kill_the_fork())
    with pytest.raises(BadField, match="more than 1 s"):
        asyncio.run(subject.compile(SLOW[0]))


def test_a_grammar_is_compiled_once_even_if_one_who_waits_for_it_leaves():
    subject, before = checker(), compilers()

    async def crowd():
        tasks = [asyncio.create_task(subject.compile(GOOD)) for _ in range(20)]
        await asyncio.sleep(0)
        tasks[0].cancel()
        return set(await asyncio.gather(*tasks[1:]))

    (compiled,) = asyncio.run(crowd())
    (process,) = compilers() - before
    process.kill()
    process.wait()
    assert asyncio.run(subject.compile(GOOD)) == compiled
    assert not compilers() - before
    assert "b+" in asyncio.run(subject.compile(grammar("regex", "b+")))


def test_the_cache_counts_what_grammars_compile_to(monkeypatch):
    monkeypatch.setattr("router.text.grammar.checker.CACHED_CHARACTERS", 1000)
    subject, before = checker(), compilers()
    short = grammar("json_schema", {"format": "uri"})
    assert len(asyncio.run(subject.compile(short))) > 1000
    (process,) = compilers() - before
    process.kill()
    process.wait()
    asyncio.run(subject.compile(short))
    assert compilers() - before


def test_the_processes_end_with_their_model():
    subject, before = checker(), compilers()
    asyncio.run(subject.compile(GOOD))
    (process,) = compilers() - before
    del subject
    process.wait(timeout=60)
    assert not process.is_running()


def test_a_tokenizer_that_llguidance_cannot_read_is_named_as_the_cause():
    with pytest.raises(BadField, match="cannot use this model's tokenizer"):
        asyncio.run(checker(word_level).compile(GOOD))
