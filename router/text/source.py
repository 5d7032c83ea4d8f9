"""What a chat template's source shows without being run."""

import itertools
import re
from contextlib import suppress

import jinja2


class TemplateSource:
    def __init__(self, text: str) -> None:
        self.text = text
        self.words = set(re.findall(r"\w+", text))
        tokens = []
        # Such a template fails when it is rendered, and the model still serves completions.
        with suppress(jinja2.TemplateSyntaxError):
            tokens = list(jinja2.Environment().lexer.tokenize(text))
        self.literals: set[str] = {t.value for t in tokens if t.type in ("data", "string")}
        """Its fixed texts, which it writes or compares with."""
        pairs = list(itertools.pairwise(tokens))
        self.keys: set[str] = {name.value for dot, name in pairs if dot.type == "dot"}
        """What it looks up as attributes."""
        self.switches: list[str] = sorted(
            {
                text.value
                for text, test in pairs
                if text.type == "string" and text.value.startswith("/") and test.test("name:in")
            }
        )
        """Commands such as `/no_think`, which it searches messages for."""
