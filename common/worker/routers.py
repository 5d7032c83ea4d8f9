"""The routers that ping a worker, each named by its connection."""

from collections.abc import Iterator


class Routers:
    def __init__(self) -> None:
        self._heard_at: dict[bytes, float] = {}
        self._former: set[bytes] = set()
        """The connections that routers had before the last update."""

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._heard_at)

    @property
    def are_back(self) -> bool:
        return len(self._heard_at) >= len(self._former)

    def is_former(self, peer: bytes) -> bool:
        return peer in self._former

    def heard(self, peer: bytes, now: float) -> None:
        self._heard_at[peer] = now

    def forget_silent(self, since: float) -> None:
        self._heard_at = {peer: at for peer, at in self._heard_at.items() if at >= since}

    def expect_anew(self) -> None:
        """Each will connect again."""
        self._former, self._heard_at = set(self._heard_at), {}
