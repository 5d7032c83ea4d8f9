"""The routers that ping a worker, each named by its connection."""

from collections.abc import Iterator

from common.wire.messages import Ping


class Routers:
    def __init__(self) -> None:
        self._heard_at: dict[bytes, float] = {}
        self._former: set[bytes] = set()
        """The connections that routers had before the last update."""
        self._earlier: set[bytes] = set()
        """Those of a release that knows no updates."""

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._heard_at)

    @property
    def are_back(self) -> bool:
        return len(self._heard_at) >= len(self._former)

    @property
    def any_earlier(self) -> bool:
        return bool(self._earlier)

    def is_former(self, peer: bytes) -> bool:
        return peer in self._former

    def heard(self, peer: bytes, ping: Ping, now: float) -> None:
        if ping.lets_go is None and peer in self._heard_at:  # A probe pings only once.
            self._earlier.add(peer)
        self._heard_at[peer] = now

    def forget_silent(self, since: float) -> None:
        self._heard_at = {peer: at for peer, at in self._heard_at.items() if at >= since}
        self._earlier.intersection_update(self._heard_at)

    def expect_anew(self) -> None:
        """Each will connect again."""
        self._former, self._heard_at = set(self._heard_at), {}
