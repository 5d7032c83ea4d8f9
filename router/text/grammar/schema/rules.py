"""The rules and terminals of a Lark grammar, as it is being written."""

from collections.abc import Iterable

from llguidance import LLMatcher, LLTokenizer

from common.wire.vocabulary import LIMITS


class Unenforceable(ValueError):
    """A schema has a keyword or value that no grammar can enforce."""


class Rules:
    """A body that is defined twice has one name, so equal parts of a schema cost nothing."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0
        self._bytes = LLTokenizer("byte", slices=[])
        self._empty: dict[str, bool] = {}

    def new_name(self, prefix: str = "r") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, *alternatives: str) -> None:
        self.lines.append(f"{name}: " + "\n | ".join(alternatives))

    def rule(self, alternatives: Iterable[str]) -> str:
        return self._named("r", " | ".join(alternatives))

    def terminal(self, alternatives: Iterable[str]) -> str:
        """The lexer matches it as one regex, which is far quicker than parsing."""
        return self._named("T", " | ".join(alternatives))

    def is_empty(self, terminal_body: str) -> bool:
        """Whether no text matches. The body cannot refer to other terminals."""
        if terminal_body not in self._empty:
            grammar = f"start: T\nT: {terminal_body}"
            matcher = LLMatcher(self._bytes, grammar, log_level=0, limits=LIMITS)
            matcher.compute_bitmask()
            problem = matcher.get_error()
            if problem and not problem.startswith("NoExtension"):
                raise Unenforceable("a pattern is too complex")
            self._empty[terminal_body] = bool(problem)
        return self._empty[terminal_body]

    def _named(self, prefix: str, body: str) -> str:
        if body.isalnum():
            return body
        if (prefix, body) not in self._names:
            self._names[prefix, body] = self.new_name(prefix)
            self.define(self._names[prefix, body], body)
        return self._names[prefix, body]
