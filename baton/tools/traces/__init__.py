"""Request traces in the public formats, also as a spreadsheet saves them."""

from baton.tools.traces.reader import TimeUnit, TraceError, TraceRequest, read_trace

__all__ = ["TimeUnit", "TraceError", "TraceRequest", "read_trace"]
