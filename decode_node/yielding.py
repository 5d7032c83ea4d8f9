"""When a decode worker leaves a shared GPU to the prefill workers.

A step takes time from the prompts that would make the batch larger, but waiting for them pauses
the streams. So only a burst that finds the worker idle is waited for, as a batch job's does.
"""


class Yielding:
    """Steps are up to `seconds` apart. With `always`, later prompts are waited for too."""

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
