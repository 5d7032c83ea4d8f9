"""Random JSON schemas, each with a valid instance, and the ways in which programs write JSON."""

import json
import re

from jsonschema import Draft202012Validator

TEXTS = [
    *["", "a", "name", "Zürich", "e\u0301", "日本語", "🙂", 'say "hi"', "a\\b", "a/b", "<b>&</b>"],
    *["line\nbreak\t\r\b\f", "\x00\x1f\x7f", "\u2028", "</s>", "<|turn|>", "<think>", "[ARGS]"],
]
INTEGERS = [0, 1, -1, 7, 10, 99, -250, 1000, 2**53 + 1, 1234567890123456789, -(10**30) - 7]
FLOATS = [0.0, 0.5, -0.25, 0.1, 0.2, 19.99, 1e-05, -2.5e-07, 1e22, 1.5e300, 0.1 + 0.2, 100.0, 1 / 3]
PATTERNS = {
    "^[a-z]+$": ["abc"],
    "^.+$": ["Zürich", "🙂/\\"],
    r"\d{2}": ["é12", "1234\n"],
    r'^(?:é|"|🙂){1,3}$': ['é"🙂'],
    r"^[^a-z]*$|^x": ["ÄÖ\n", "xyz"],
    r"^(?!-)[\w-]+$": ["a-b"],
    r"(?i)^(ab|ü)\s?$": ["Ü", "aB\t"],
}
FORMATS = {
    "date": ["2024-02-29", "1999-12-31"],
    "email": ["a.b+c@example.com"],
    "ipv4": ["192.0.2.255"],
    "ipv6": ["::", "2001:db8::1", "::ffff:192.0.2.1", "1:2:3:4:5:6:7:8"],
    "uuid": ["123e4567-e89b-12d3-a456-426614174000"],
}


def is_valid(schema, text):
    def refuse(constant):
        raise ValueError(constant)

    instance = json.loads(text, parse_constant=refuse)
    json.dumps(instance, allow_nan=False, ensure_ascii=False).encode()
    checker = Draft202012Validator.FORMAT_CHECKER
    return Draft202012Validator(schema, format_checker=checker).is_valid(instance)


def written(instance, rng):
    """With its properties in any order, and the layout and escapes of some program."""
    layout = rng.choice([{}, {"separators": (",", ":")}, {"indent": 2}, {"indent": "\t"}])
    text = json.dumps(_shuffled(instance, rng), ensure_ascii=rng.random() < 0.5, **layout)
    if rng.random() < 0.3:
        text = text.replace("/", "\\/").replace("<", "\\u003c").replace("\n", "\r\n")
        text = re.sub(r"(?<!\\)\\u(\w{4})", lambda escape: "\\u" + escape[1].upper(), text)
    return rng.choice(["", "", " ", "\n"]) + text + rng.choice(["", "", "\n"])


def _shuffled(value, rng):
    if isinstance(value, dict):
        return {name: _shuffled(value[name], rng) for name in rng.sample(list(value), len(value))}
    return [_shuffled(item, rng) for item in value] if isinstance(value, list) else value


class Generator:
    def __init__(self, rng):
        self._rng, self._definitions = rng, {}

    def document(self):
        self._definitions = {}
        schema, instance = self._pair(3)
        return schema | {"$defs": self._definitions}, instance

    def _pair(self, depth):
        kinds = [self._string, self._number, self._constant, self._anything]
        if depth:
            kinds += [self._object, self._object, self._object, self._array, self._combined]
        return self._rng.choice(kinds)(depth - 1)

    def _some(self, **keywords):
        return {name: value for name, value in keywords.items() if self._rng.random() < 0.4}

    def _value(self, depth=2):
        rng = self._rng
        if depth and rng.random() < 0.3:
            items = {name: self._value(depth - 1) for name in rng.sample(TEXTS, rng.randrange(3))}
            return rng.choice([items, list(items.values())])
        return rng.choice(rng.choice([TEXTS, INTEGERS, FLOATS, [True, False, None]]))

    def _anything(self, depth):
        return {}, self._value()

    def _constant(self, depth):
        values = [self._value() for _ in range(3)]
        return self._rng.choice([{"const": values[1]}, {"enum": values}]), values[1]

    def _string(self, depth):
        rng = self._rng
        keyword, table = rng.choice([("pattern", PATTERNS), ("format", FORMATS), ("title", None)])
        value = rng.choice(list(table or ["any"]))
        text = rng.choice(table[value] if table else TEXTS)
        lengths = self._some(minLength=len(text), maxLength=len(text) + rng.randrange(2))
        return {"type": "string", keyword: value, **lengths}, text

    def _number(self, depth):
        rng = self._rng
        kind = rng.choice(["integer", "number"])
        value = rng.choice(INTEGERS if kind == "integer" else INTEGERS + FLOATS)
        below = [bound for bound in INTEGERS + FLOATS if bound < value] or [-1e301]
        above = [bound for bound in INTEGERS + FLOATS if bound > value] or [1e301]
        bounds = self._some(
            minimum=rng.choice([value, rng.choice(below)]),
            maximum=rng.choice([value, rng.choice(above)]),
            exclusiveMinimum=rng.choice(below),
            exclusiveMaximum=rng.choice(above),
        )
        if kind == "integer" and abs(value) < 10**20:  # jsonschema divides decimals as doubles.
            steps = [step for step in (1, 2, 3, 7, 10, 11, 125) if value % step == 0]
            bounds |= self._some(multipleOf=rng.choice(steps))
        return {"type": kind, **bounds}, value

    def _array(self, depth):
        rng = self._rng
        first = [self._pair(depth) for _ in range(rng.randrange(3))]
        rest, item = self._pair(depth)
        items = [value for _, value in first] + [item] * rng.randrange(3)
        counts = self._some(minItems=len(items), maxItems=len(items) + rng.randrange(2))
        prefix = [schema for schema, _ in first]
        return {"type": "array", "prefixItems": prefix, "items": rest, **counts}, items

    def _object(self, depth):
        rng = self._rng
        pairs = {name: self._pair(depth) for name in rng.sample(TEXTS, rng.randrange(5))}
        instance = {name: value for name, (_, value) in pairs.items() if rng.random() < 0.8}
        schema = {
            "type": "object",
            "properties": {name: own for name, (own, _) in pairs.items()},
            "required": [name for name in instance if rng.random() < 0.6],
        }
        if rng.random() < 0.2:
            own, instance["x-ü"] = self._pair(0)
            schema["patternProperties"] = {"^x-": own}
        if rng.random() < 0.5:
            schema["additionalProperties"] = False
        elif rng.random() < 0.5:
            schema["additionalProperties"], instance["más"] = self._pair(0)
        if rng.random() < 0.3:
            names = {"enum": [*instance, *rng.sample(TEXTS, 2)]}
            short = {"maxLength": max(map(len, instance), default=1)}
            schema["propertyNames"] = rng.choice(
                [names, short, {"anyOf": [names, {"pattern": "^x"}]}]
            )
        least = min(len(instance), len(schema["required"]) + 1)
        return schema | self._some(minProperties=least, maxProperties=len(instance)), instance

    def _combined(self, depth):
        rng = self._rng
        (schema, instance), (other, _) = self._pair(depth), self._pair(depth)
        kind = rng.choice(["anyOf", "oneOf", "allOf", "$ref"])
        if kind == "anyOf":
            return {"anyOf": rng.sample([schema, other], 2)}, instance
        if kind == "oneOf":
            options = [
                {"properties": {"tag": {"const": tag}, "body": body}, "required": ["tag"]}
                for tag, body in enumerate([schema, other])
            ]
            return {"type": "object", "oneOf": options}, {"tag": 0, "body": instance}
        if kind == "allOf":
            return {"allOf": [schema, {"enum": [instance, self._value()]}]}, instance
        name = f"d{len(self._definitions)}"
        self._definitions[name] = schema
        return {"$ref": f"#/$defs/{name}"}, instance
