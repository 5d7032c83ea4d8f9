"""`baton bench`: load on a server, the router's capacity, and the speed of the KV hand-off."""


class BenchError(Exception):
    """A measurement cannot be made. The message is for the user."""
