"""Ends a text at a stop string, however the string is spread over tokens."""


class StopMatcher:
    """The stop string that ends first wins. If two end together, the longer one does.

    Two texts are searched: the one that the client sees, and the same with its skipped special
    tokens written out, so that `<|im_start|>` can be a stop string.
    """

    __slots__ = ("_stops", "_with_skipped", "held", "matched")

    def __init__(self, stops: list[str]) -> None:
        self._stops = stops
        self.held = ""
        """The end of the text, which is held back because a stop string may begin with it."""
        self.matched: str | None = None
        """The stop string that ended the text."""
        self._with_skipped: tuple[str, str] | None = None
        """`held` with its skipped tokens, if that differs, and a mask of the same length: 1 for
        each character that the client sees, 0 for the others."""

    def push(self, text: str, skipped: str = "", may_stop: bool = True) -> str:
        """The text that is now known to come before any stop string.

        A token has `text`, or is a special one whose text is `skipped`. `may_stop` is false up to
        `min_tokens`, and a stop string that ends there stays in the text.
        """
        seen = self.held + text
        safe, stop = self._search(seen, len(text), may_stop)
        if skipped or self._with_skipped:
            spelled, visible = self._with_skipped or (self.held, "1" * len(self.held))
            spelled += text + skipped
            visible += "1" * len(text) + "0" * len(skipped)
            start, spelled_stop = self._search(spelled, len(text + skipped), may_stop)
            also_safe = len(seen) - visible.count("1", start)
            if spelled_stop and (not stop or also_safe < safe):
                safe, stop = also_safe, spelled_stop
            elif not stop:
                safe = min(safe, also_safe)
            same = visible[start:] == "1" * (len(seen) - safe)
            self._with_skipped = None if same else (spelled[start:], visible[start:])
        self.matched = stop
        self.held = "" if stop else seen[safe:]
        return seen[:safe]

    def _search(self, text: str, new: int, may_stop: bool) -> tuple[int, str | None]:
        """The start of a stop string that ends in the `new` last characters, and that string.
        Without one, where one may yet turn out to start."""
        old = len(text) - new
        found = [
            (at + len(stop), at)
            for stop in self._stops
            if (at := text.find(stop, max(0, old - len(stop) + 1))) >= 0
        ]
        if found and may_stop:
            end, start = min(found)
            return start, text[start:end]
        return min([start_of_prefix(text, stop) for stop in self._stops]), None


def start_of_prefix(text: str, stop: str) -> int:
    """Where the longest end of `text` that `stop` begins with starts."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
