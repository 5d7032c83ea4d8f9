"""The classes of requests between which routers and workers share the fleet.

An address does not tell clients apart, since many come through one proxy. Size does: a flood is
many requests of one class, and the short request that it would hold up is of another.
"""

from typing import Annotated, NamedTuple

from msgspec import Meta

SHORT_ANSWER = 256
"""In tokens. An answer that is allowed more, and may stop by itself, has an unknown length."""
SHORT_PROMPT = 2048
PATIENCE_SECONDS = 0.5
"""How long a request waits before it may preempt another, and the time between two probes."""
RECENT_SECONDS = 6.0
"""For so long after it came, a request of unknown length is taken to be short."""

Size = Annotated[int, Meta(ge=1, le=2**31 - 1)]


class RequestClass(NamedTuple):
    """Sizes are rounded down to steps of a factor of four, and small ones are all alike."""

    choices: Size = 1
    """Over all the prompts of the request."""
    prompt: Size = 128
    max_tokens: Size = 16
    open_ended: bool = False
    """Whether it may stop by itself long before `max_tokens`, so that its length is unknown."""

    @classmethod
    def of(cls, choices: int, prompt: int, max_tokens: int, may_stop: bool) -> "RequestClass":
        sizes = _round(choices, 1), _round(prompt, 128), _round(max_tokens, 16)
        return cls(*sizes, open_ended=may_stop and max_tokens > SHORT_ANSWER)

    @property
    def is_probed(self) -> bool:
        """Whether a short request could be queued in this class behind long ones that look alike.

        If so, the class's newest request is now and then run out of turn, as a *probe*.
        """
        return self.open_ended and self.choices == 1 and self.prompt < SHORT_PROMPT


def _round(size: int, step: int) -> int:
    while size >= 4 * step:
        step *= 4
    return step
