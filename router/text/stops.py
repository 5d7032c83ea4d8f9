"""Ends a text at a stop string, however the string is spread over tokens."""


class StopMatcher:
    """The stop string that is completed first wins, and of two such the longer one.

    It is looked for in the text that the client sees, and in that text with its skipped special
    tokens spelled out.
    """

    __slots__ = ("_spelled", "_stops", "held", "matched", "stopped")

    def __init__(self, stops: list[str]) -> None:
        self._stops = stops
        self.held = ""
        """The end of the text so far, which may come to belong to a stop string."""
        self.stopped = False
        self.matched: str | None = None
        """The stop string that ended the text."""
        self._spelled: tuple[str, str] | None = None
        """Like `held` with skipped tokens, if that differs. The second text has a 1 for each
        character that the client sees, and a 0 for the others."""

    def push(self, text: str, skipped: str = "", may_stop: bool = True) -> str:
        """The text that is now known to come before any stop string.

        A token brings `text`, or else is `skipped`. Unless it `may_stop`, a stop string that it
        completes stays in the text.
        """
        seen = self.held + text
        safe, stop = self._search(seen, len(text), may_stop)
        if skipped or self._spelled:
            spelled, marks = self._spelled or (self.held, "1" * len(self.held))
            spelled, marks = spelled + text + skipped, marks + "1" * len(text) + "0" * len(skipped)
            start, spelled_stop = self._search(spelled, len(text + skipped), may_stop)
            also_safe = len(seen) - marks.count("1", start)
            if spelled_stop and (not stop or also_safe < safe):
                safe, stop = also_safe, spelled_stop
            elif not stop:
                safe = min(safe, also_safe)
            same = marks[start:] == "1" * (len(seen) - safe)
            self._spelled = None if same else (spelled[start:], marks[start:])
        self.stopped, self.matched = stop is not None, stop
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
