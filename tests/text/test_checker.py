"""No grammar harms the process that asks about it, or holds up another."""

import asyncio

import psutil
import pytest

from router.text.chat import BadField, Constraint
from router.text.checker import GrammarChecker
from router.text.grammar import GrammarWriter
from tests.router.vocabularies import END, byte_level, word_level


def checker(family=byte_level, **limits):
    return GrammarChecker(family().to_str().encode(), (END,), **limits)


def grammar(kind, value):
    return GrammarWriter({}).write(Constraint(kind, value, "the_field"))


def compilers():
    children = psutil.Process().children()
    alive = (child for child in children if child.status() != psutil.STATUS_ZOMBIE)
    return {child for child in alive if "compiler.py" in " ".join(child.cmdline())}


GOOD = grammar("regex", "a+")
SLOW = grammar("grammar", "\n" * 1_000_000 + 'root ::= "a"')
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
    assert asyncio.run(checker().compile(grammar("json_schema", schema))).count("array") == 64


def test_a_slow_grammar_is_given_up_and_others_pass_it():
    subject = checker(cpu_seconds=2)

    async def race():
        slow = asyncio.create_task(subject.compile(SLOW))
        await asyncio.sleep(0)
        await subject.compile(GOOD)
        assert not slow.done()
        await slow

    with pytest.raises(BadField, match="more than 2 s to compile"):
        asyncio.run(race())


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
