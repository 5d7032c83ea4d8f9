"""When a decode worker leaves a shared GPU to the prefill workers.

A decode step takes GPU time from the prompts that would enlarge its batch, but waiting for them
raises the ITL. So by default the worker waits only during a burst of prompts that found it idle,
as when a batch job starts.
"""


class Yielding:
    """Delays a step until `seconds` after the last. With `always`, also outside a burst."""

    def __init__(self, seconds: float, always: bool) -> None:
        self._seconds, self._always = seconds, always
        self._idle, self._in_burst = True, False
        self._prompt_seen_at = self._stepped_at = 0.0

    def observe(self, requests: int, prompts: int, now: float) -> None:
        """`prompts` of the worker's `requests` are still with prefill workers."""
        if self._idle or (self._in_burst and prompts):
            self._in_burst, self._prompt_seen_at = True, now
        elif now - self._prompt_seen_at > self._seconds:
            self._in_burst = False
        self._idle = not requests

    def stepped(self, now: float) -> None:
        self._stepped_at = now

    def until(self, now: float) -> float | None:
        """When the next step is due, if it should wait for a prompt that is being computed."""
        due = self._stepped_at + self._seconds
        return due if now < due and (self._in_burst or self._always) else None
