"""Request traces: the Mooncake JSONL and Azure CSV formats, also as a spreadsheet saves them."""

from baton.traces.reader import read_trace
from baton.traces.request import BLOCK_TOKENS, TraceError, TraceRequest

__all__ = ["BLOCK_TOKENS", "TraceError", "TraceRequest", "read_trace"]
