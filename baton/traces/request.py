"""What a trace holds, whatever its format."""

from dataclasses import dataclass

BLOCK_TOKENS = 512


class TraceError(ValueError):
    """A trace cannot be read. The message names the file, the line and the cause."""


@dataclass(frozen=True, slots=True)
class TraceRequest:
    at: float
    """Seconds after the trace's first request."""
    prompt_tokens: int
    output_tokens: int
    blocks: tuple[int, ...] = ()
    """An id for each `BLOCK_TOKENS` of the prompt, the last of which may be short.

    Prompts share a prefix as far as their ids are equal. Empty if the trace does not say.
    """
