"""Ends a text at a stop string, however the string is spread over tokens."""


class StopMatcher:
    """The stop string that is completed first wins, and of two such the longer one."""

    __slots__ = ("_stops", "held", "matched", "stopped")

    def __init__(self, stops: list[str]) -> None:
        self._stops = stops
        self.held = ""
        """The end of the text so far, which may be the beginning of a stop string."""
        self.stopped = False
        self.matched: str | None = None
        """The stop string that ended the text."""

    def push(self, text: str) -> str:
        """The text that is now known to come before any stop string."""
        text = self.held + text
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.held, self.stopped, self.matched = "", True, text[start:end]
            return text[:start]
        safe = min([start_of_prefix(text, stop) for stop in self._stops])
        self.held = text[safe:]
        return text[:safe]


def start_of_prefix(text: str, stop: str) -> int:
    """Where the longest end of `text` that `stop` begins with starts."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
