"""Writes the grammar of the JSON texts that satisfy a schema."""

import json
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import Any

from llguidance import regex_to_lark

from router.text.grammar.schema.branches import Branch, Document, Schema
from router.text.grammar.schema.formats import FORMATS, FREE_FORMATS
from router.text.grammar.schema.numbers import Numbers
from router.text.grammar.schema.objects import Members, write_object
from router.text.grammar.schema.patterns import matching
from router.text.grammar.schema.regexes import EVERYTHING, one_of, spellings
from router.text.grammar.schema.rules import Rules, Unenforceable

_INDENT = 8
"""The most for each level of nesting. Without a limit, a small model may write only spaces."""
_DEEPEST = 10
_LEADING_SPACE = r"/[ \t\r\n]{1,4}/"
_TRAILING_SPACE = r"/\r?\n/"
"""Only one line break: a model that wants to add a remark fills all the space it is allowed."""
_OPTIONS: dict[str, Any] = {
    **dict.fromkeys(["ordered_properties", "lenient", "coerce_one_of"], False),
    **dict.fromkeys(["whitespace_flexible", "json_allow_general_unicode_escapes"], True),
    **{"whitespace_pattern": "", "item_separator": ",", "key_separator": ":"},
}
"""What `x-guidance` may set, with the defaults."""
_LONGEST_COUNT = 2**31 - 2
_STRING = {"type": "string"}


class SchemaWriter:
    """Writes the rules for all schemas of one grammar. They share their terminals, or each tool
    would add to the time that a worker needs to compile it.

    Where no value satisfies a schema, a method returns None or no alternatives.
    """

    def __init__(self) -> None:
        self._rules = Rules()
        self._numbers: dict[tuple[Numbers, bool], list[str]] = {}
        self._spacing = _OPTIONS.copy()
        self._depth = 0
        """No value nests deeper, unless this has reached `_DEEPEST`."""

    def add(self, source: str, also: str, lenient: bool, padded: bool, ordered: bool) -> str:
        """The name of a rule for the JSON that satisfies both schemas. Raises ValueError.

        `also` has no `$ref`. If `padded`, white space may stand around the value.
        """
        schema = json.loads(source, parse_float=Fraction)
        options = _changed_options(schema)
        self._spacing |= options
        self._ordered = schema.get("x-guidance", {}).get("ordered_properties", ordered)
        self._document = Document(
            schema, lenient or "lenient" in options, "coerce_one_of" in options
        )
        self._containers: dict[tuple[object, ...], str | None] = {}
        if not (name := self._value([schema, json.loads(also)])):
            raise ValueError("no text satisfies it")
        if padded and not options.keys() & {"whitespace_flexible", "whitespace_pattern"}:
            return self._rules.rule([f"{_LEADING_SPACE}? {name} {_TRAILING_SPACE}?"])
        return name

    def lines(self) -> list[str]:
        """The definitions of all those names, in Lark."""
        indent = _INDENT * min(self._depth, _DEEPEST)
        space = rf"[ \t]{{0,{_INDENT}}}(?:(?:\r?\n){{1,2}}[ \t]{{0,{indent}}})?"
        space *= self._spacing["whitespace_flexible"]
        if pattern := self._spacing["whitespace_pattern"]:
            space = f"(?:{regex_to_lark(pattern)})?"
        # White space is part of the punctuation, which spares the parser a step for it.
        punctuation = {
            "OPEN": rf"\{{{space}",
            "CLOSE": rf"{space}\}}",
            "OPEN_ARRAY": rf"\[{space}",
            "CLOSE_ARRAY": rf"{space}\]",
            "COMMA": f"{space}(?:{regex_to_lark(self._spacing['item_separator'])}){space}",
            "COLON": f"{space}(?:{regex_to_lark(self._spacing['key_separator'])}){space}",
        }
        terminals = [f"{name}: /{pattern}/" for name, pattern in punctuation.items()]
        return terminals + self._rules.lines if self._rules.lines else []

    def _value(self, schemas: Iterable[Schema]) -> str | None:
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
            options.append(self._rules.terminal(dict.fromkeys(scalars)))
        return self._rules.rule(dict.fromkeys(options)) if options else None

    def _scalars(self, branch: Branch) -> list[str]:
        found = ['"null"'] if "null" in branch.types else []
        if "boolean" in branch.types:
            found += ['"true"', '"false"']
        if "integer" in branch.types:
            numbers, whole = key = Numbers.of(branch), "number" not in branch.types
            if key not in self._numbers:
                self._numbers[key] = numbers.terminals(self._rules, whole)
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
                found += numbers.terminals_of(value, self._rules, "number" not in branch.types)
        return found + self._string(branch, [f'/"{one_of(texts)}"/']) if texts else found

    def _string(self, branch: Branch, conditions: list[str]) -> list[str]:
        patterns = branch.all("pattern")
        for part in branch.parts:
            if (name := part.get("format", "")) in FORMATS:
                patterns.append(FORMATS[name])
            # zod describes each of its own formats with a pattern beside it.
            elif name not in FREE_FORMATS and "pattern" not in part:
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
        return [] if may_be_empty and self._rules.is_empty(body) else [body]

    def _matching(self, pattern: str) -> str | None:
        try:
            return matching(pattern)
        except Unenforceable as error:
            self._document.refuse(str(error))
            return None

    def _container(
        self, kind: str, branch: Branch, write: Callable[[Branch], str | None]
    ) -> str | None:
        """An array's or object's rule. It is named first, since its body may refer to it."""
        key = kind, *map(id, branch.parts)
        self._depth += _DEEPEST if key in self._containers else 1
        if key not in self._containers:
            name = self._containers[key] = self._rules.new_name()
            body = write(branch)
            self._rules.define(name, body or f"/{spellings(())}/")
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
            item = self._value(first[at] if at < len(first) else rest for first, rest in schemas)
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
                inner = self._rules.rule([inner]) + "?"
        return f"OPEN_ARRAY {inner} CLOSE_ARRAY"

    def _object(self, branch: Branch) -> str | None:
        declared = {name: None for names in branch.all("properties") for name in names}
        declared |= branch.required
        namings = self._document.branches([_STRING, *branch.all("propertyNames")])
        declared |= {name: None for naming in namings for _, name in naming.values or ()}
        extra = self._extra_properties(branch, list(declared), namings)
        required: list[tuple[str, str]] = []
        optional: list[tuple[str, str]] = []
        for name in declared:
            spelled = f'/"{one_of([name])}"/'
            listing = (n for n in namings if n.values is None or ("string", name) in n.values)
            is_allowed = any(self._string(naming, [spelled]) for naming in listing)
            if is_allowed and (value := self._value(branch.property_schemas(name))):
                terminal = self._rules.terminal([spelled])
                (required if name in branch.required else optional).append((terminal, value))
            elif name in branch.required:
                return None
        members = self._counted(Members(required, optional, extra), *branch.counts("Properties"))
        return write_object(self._rules, members, self._ordered) if members else None

    def _extra_properties(
        self, branch: Branch, declared: list[str], namings: list[Branch]
    ) -> list[tuple[str, str]]:
        """A name's terminal and a value's rule for each set of `patternProperties` that an
        undeclared name can match. `namings` are the branches of `propertyNames`."""
        patterns = {pattern: None for each in branch.all("patternProperties") for pattern in each}
        # Letters have no escapes in these names, or an excluded name could come in disguise.
        name = f'/"{spellings(EVERYTHING, escapes_letters=not (declared or patterns))}*"/'
        if not (patterns or branch.all("propertyNames")):  # `is_empty` needs it written out.
            name = self._rules.terminal([name])
        name += f' & ~/"{one_of(declared)}"/' if declared else ""
        names = [body for n in namings if n.values is None for body in self._string(n, [name])]
        kinds: list[tuple[str, set[str]]] = [(body, set()) for body in names]
        for pattern in patterns:
            found = self._matching(pattern)
            if not found:  # Lenient, so any name may be one of the pattern's, with any value.
                return [(self._rules.terminal([body]), self._value([]) or "") for body in names]
            split = [(f"{body} & ~{found}", matched) for body, matched in kinds]
            split += [(f"{body} & {found}", matched | {pattern}) for body, matched in kinds]
            kinds = [kind for kind in split if not self._rules.is_empty(kind[0])]
        values = [(body, self._value(branch.member_schemas(None, found))) for body, found in kinds]
        return [(self._rules.terminal([body]), value) for body, value in values if value]

    def _counted(self, members: Members, least: int, most: int | None) -> Members | None:
        """Applies `minProperties` and `maxProperties`. None if no object satisfies them."""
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


def _changed_options(schema: dict[str, Any]) -> dict[str, Any]:
    """The options in `x-guidance` that differ from their defaults."""
    if not isinstance(given := schema.get("x-guidance", {}), dict):
        raise ValueError("x-guidance must be an object")
    for name, value in given.items():
        is_known = name in _OPTIONS and type(value) is type(_OPTIONS[name])
        if not is_known or (name == "json_allow_general_unicode_escapes" and not value):
            raise ValueError(f"x-guidance cannot set {name:.50} to {value!r:.50}")
    return {name: value for name, value in given.items() if value != _OPTIONS[name]}


def _times(least: int, most: int | None) -> str:
    if least > _LONGEST_COUNT:
        raise ValueError(f"no answer can have {least} items or characters")
    if most is None or most > _LONGEST_COUNT:
        return f"{{{least},}}" if least else "*"
    return f"{{{least},{most}}}"
