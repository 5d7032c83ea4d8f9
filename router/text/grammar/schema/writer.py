"""Writes the grammar of the JSON texts that satisfy a schema."""

import json
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import Any

from router.text.grammar.schema.branches import Branch, Document, Schema
from router.text.grammar.schema.formats import FORMATS
from router.text.grammar.schema.numbers import Numbers
from router.text.grammar.schema.objects import Members, write_object
from router.text.grammar.schema.patterns import matching
from router.text.grammar.schema.regexes import EVERYTHING, one_of, spellings
from router.text.grammar.schema.rules import Rules, Unenforceable

_INDENT = 8
"""For each level of nesting. Given any amount of space, a small model may write nothing else."""
_DEEPEST = 10
_LEADING_SPACE = r"/[ \t\r\n]{1,4}/"
_TRAILING_SPACE = r"/\r?\n/"
"""No more, since a model that would go on with prose writes all the white space that it may."""
_OPTIONS = {"whitespace_flexible": True, "ordered_properties": False}
"""What `x-guidance` may set, with the defaults."""
_LONGEST_COUNT = 2**31 - 2


class SchemaWriter:
    """The schemas of one grammar share their terminals, or each tool would add to the time that a
    worker needs to compile it."""

    def __init__(self) -> None:
        self._rules = Rules()
        self._numbers: dict[tuple[Numbers, bool], list[str]] = {}
        self._depth, self._spaced = 0, True

    def add(self, source: str, also: str, lenient: bool, padded: bool) -> str:
        """The name of a rule for the JSON that satisfies both schemas. Raises ValueError.

        `also` has no `$ref`. If `padded`, white space may stand around the value.
        """
        schema = json.loads(source, parse_float=Fraction)
        options, document = _options(schema), Document(schema, lenient)
        values = _Values(self._rules, self._numbers, document, options["ordered_properties"])
        if not (name := values.value([schema, json.loads(also)])):
            raise ValueError("no text satisfies it")
        self._depth = max(self._depth, values.depth)
        self._spaced &= options["whitespace_flexible"]
        if padded and self._spaced:
            return self._rules.rule([f"{_LEADING_SPACE}? {name} {_TRAILING_SPACE}?"])
        return name

    def lines(self) -> list[str]:
        """The definitions of all those names, in Lark."""
        indent = _INDENT * min(self._depth, _DEEPEST)
        space = rf"[ \t]{{0,{_INDENT}}}(?:(?:\r?\n){{1,2}}[ \t]{{0,{indent}}})?" * self._spaced
        # White space is part of the punctuation, which spares the parser a step for it.
        punctuation = {
            "OPEN": rf"\{{{space}",
            "CLOSE": rf"{space}\}}",
            "OPEN_ARRAY": rf"\[{space}",
            "CLOSE_ARRAY": rf"{space}\]",
            "COMMA": f"{space},{space}",
            "COLON": f"{space}:{space}",
        }
        terminals = [f"{name}: /{pattern}/" for name, pattern in punctuation.items()]
        return terminals + self._rules.lines if self._rules.lines else []


def _options(schema: dict[str, Any]) -> dict[str, bool]:
    given = schema.get("x-guidance", {})
    if not isinstance(given, dict) or any(
        name not in _OPTIONS or not isinstance(value, bool) for name, value in given.items()
    ):
        raise ValueError(f"x-guidance may only set {' and '.join(_OPTIONS)} to true or false")
    return _OPTIONS | given


class _Values:
    """Writes the rules of one schema. What no value satisfies gets None, or no alternative."""

    def __init__(
        self,
        rules: Rules,
        numbers: dict[tuple[Numbers, bool], list[str]],
        document: Document,
        ordered: bool,
    ) -> None:
        self.rules, self._numbers = rules, numbers
        self.depth = 0
        """The value nests no deeper, unless this has reached `_DEEPEST`."""
        self._document, self._ordered = document, ordered
        self._containers: dict[tuple[object, ...], str | None] = {}

    def value(self, schemas: Iterable[Schema]) -> str | None:
        """The name of a rule or terminal."""
        scalars, options = [], []
        for branch in self._document.branches(schemas):
            if branch.values is not None:
                scalars += self._constants(branch)
                continue
            scalars += self._scalars(branch)
            for kind, write in ("array", self._array), ("object", self._object):
                if kind in branch.types and (name := self._container(kind, branch, write)):
                    options.append(name)
        if scalars:
            options.append(self.rules.terminal(dict.fromkeys(scalars)))
        return self.rules.rule(dict.fromkeys(options)) if options else None

    def _scalars(self, branch: Branch) -> list[str]:
        found = ['"null"'] if "null" in branch.types else []
        if "boolean" in branch.types:
            found += ['"true"', '"false"']
        if "integer" in branch.types:
            numbers, whole = key = Numbers.of(branch), "number" not in branch.types
            if key not in self._numbers:
                self._numbers[key] = numbers.terminals(self.rules, whole)
            found += self._numbers[key]
        if "string" in branch.types:
            found += self._string(branch, [])
        return found

    def _constants(self, branch: Branch) -> list[str]:
        assert branch.values is not None
        found, texts, numbers = [], [], Numbers.of(branch)
        for (kind, _), value in branch.values.items():
            if kind == "string":
                texts.append(value)
            elif kind in ("null", "boolean"):
                found.append(f'"{json.dumps(value)}"')
            else:
                found += numbers.terminals_of(value, self.rules, "number" not in branch.types)
        return found + self._string(branch, [f'/"{one_of(texts)}"/']) if texts else found

    def _string(self, branch: Branch, conditions: list[str]) -> list[str]:
        patterns = branch.all("pattern")
        for name in branch.all("format"):
            if name in FORMATS:
                patterns.append(FORMATS[name])
            else:
                self._document.refuse(f"the format {name!r:.50} is not supported")
        conditions = conditions + list(filter(None, map(self._matching, patterns)))
        least, most = branch.counts("Length")
        if most is not None and least > most:
            return []
        if least or most is not None or not conditions:
            character = spellings(EVERYTHING, escapes_letters=not conditions)
            conditions.append(f'/"{character}{_times(least, most)}"/')
        body = " & ".join(conditions)
        may_be_empty = patterns or len(conditions) > 1
        return [] if may_be_empty and self.rules.is_empty(body) else [body]

    def _matching(self, pattern: str) -> str | None:
        try:
            return matching(pattern)
        except Unenforceable as error:
            self._document.refuse(str(error))
            return None

    def _container(
        self, kind: str, branch: Branch, write: Callable[[Branch], str | None]
    ) -> str | None:
        """The rule has its name before its body is written, since the body may refer to it."""
        key = kind, *map(id, branch.parts)
        self.depth += _DEEPEST if key in self._containers else 1
        if key not in self._containers:
            name = self._containers[key] = self.rules.new_name()
            body = write(branch)
            self.rules.define(name, body or f"/{spellings(())}/")
            if not body:
                self._containers[key] = None
        return self._containers[key]

    def _array(self, branch: Branch) -> str | None:
        least, most = branch.counts("Items")
        schemas = [self._document.items(part) for part in branch.parts]
        listed = max((len(first) for first, _ in schemas), default=0)
        items = []
        # The last of them stands for all further items.
        for at in range(listed + 1 if most is None else min(listed + 1, most)):
            item = self.value(first[at] if at < len(first) else rest for first, rest in schemas)
            if not item:
                most = at
                break
            items.append(item)
        if most is not None and least > most:
            return None
        inner = ""
        if len(items) > listed and most != len(items):
            further = max(least - len(items), 0), most and most - len(items)
            inner = f"(COMMA {items[-1]}){_times(*further)}"
        for at in reversed(range(len(items))):
            inner = f"{'COMMA ' * bool(at)}{items[at]} {inner}"
            if at >= least:
                inner = self.rules.rule([inner]) + "?"
        return f"OPEN_ARRAY {inner} CLOSE_ARRAY"

    def _object(self, branch: Branch) -> str | None:
        declared = {name: None for names in branch.all("properties") for name in names}
        declared |= branch.required
        extra = self._extra_properties(branch, list(declared))
        required: list[tuple[str, str]] = []
        optional: list[tuple[str, str]] = []
        for name in declared:
            if value := self.value(branch.property_schemas(name)):
                terminal = self.rules.terminal([f'/"{one_of([name])}"/'])
                (required if name in branch.required else optional).append((terminal, value))
            elif name in branch.required:
                return None
        members = self._counted(Members(required, optional, extra), *branch.counts("Properties"))
        return write_object(self.rules, members, self._ordered) if members else None

    def _extra_properties(self, branch: Branch, declared: list[str]) -> list[tuple[str, str]]:
        """One for each set of `patternProperties` that an undeclared name can match."""
        patterns = {pattern: None for each in branch.all("patternProperties") for pattern in each}
        # Letters have no escapes in these names, or an excluded name could come in disguise.
        name = f'/"{spellings(EVERYTHING, escapes_letters=not (declared or patterns))}*"/'
        name = name if patterns else self.rules.terminal([name])
        kinds: list[tuple[str, set[str]]] = [
            (f'{name} & ~/"{one_of(declared)}"/' if declared else name, set())
        ]
        for pattern in patterns:
            found = self._matching(pattern)
            if not found:  # Lenient, so any name may be one of the pattern's, with any value.
                return [(self.rules.terminal([kinds[0][0]]), self.value([]) or "")]
            split = [(f"{body} & ~{found}", matched) for body, matched in kinds]
            split += [(f"{body} & {found}", matched | {pattern}) for body, matched in kinds]
            kinds = [kind for kind in split if not self.rules.is_empty(kind[0])]
        values = [(body, self.value(branch.member_schemas(None, found))) for body, found in kinds]
        return [(self.rules.terminal([body]), value) for body, value in values if value]

    def _counted(self, members: Members, least: int, most: int | None) -> Members | None:
        """With `minProperties` and `maxProperties`."""
        required, optional, extra = members.required, members.optional, members.extra
        least, most = max(least - len(required), 0), None if most is None else most - len(required)
        if not extra and (most is None or most >= len(optional)):
            return None if least > len(optional) else self._checked(members, least, None)
        if most is not None and least > most:
            return None
        return Members(required, [], []) if most == 0 else self._checked(members, least, most)

    def _checked(self, members: Members, least: int, most: int | None) -> Members:
        counted = Members(members.required, members.optional, members.extra, least, most)
        if counted.counter_bits and not counted.have_flags:
            self._document.refuse("minProperties and maxProperties need an object of fewer names")
            return members
        if least > 1 and members.extra:
            # The grammar cannot tell whether an undeclared name is new.
            self._document.refuse("minProperties cannot demand two undeclared properties")
        return counted


def _times(least: int, most: int | None) -> str:
    if least > _LONGEST_COUNT:
        raise ValueError(f"no answer can have {least} items or characters")
    if most is None or most > _LONGEST_COUNT:
        return f"{{{least},}}" if least else "*"
    return f"{{{least},{most}}}"
