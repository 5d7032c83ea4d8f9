"""A worker's ZeroMQ sockets, used by the engine loop's thread alone. Others may only `wake` it."""

import logging
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
import zmq

from common.wire import sockets
from common.wire.address import Address
from common.wire.messages import Message, ToDecode, ToWorker
from common.wire.secret import Secret

log = logging.getLogger(__name__)

IDLE_SECONDS = 600.0
"""A connection to a prefill worker is closed when nothing was sent on it for this long."""
BURST = 512
"""The most messages taken from a socket before the engine gets its turn."""
_MORE_FOLLOWS = zmq.NOBLOCK | zmq.SNDMORE


class Messenger:
    """Routers and decode workers connect to us, and are named by their connection's identity.
    We connect to prefill workers, which are named by their address."""

    def __init__(self, address: Address, secret: Secret | None, folder: Path | None = None) -> None:
        self._context, self._secret = zmq.Context(), secret
        try:
            self._listener, self.port = sockets.listen(self._context, address, secret, folder)
        except zmq.ZMQError as error:
            raise ValueError(f"cannot listen for messages on {address}: {error}") from None
        self._dealers: dict[str, sockets.Socket] = {}
        self._used_at: dict[str, float] = {}
        self._poller = zmq.Poller()
        self._poller.register(self._listener, zmq.POLLIN)
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK)
        self._poller.register(self._wakeup, zmq.POLLIN)
        self._encode = msgspec.msgpack.Encoder().encode
        self._orders = msgspec.msgpack.Decoder(ToWorker)
        self._answers = msgspec.msgpack.Decoder(ToDecode)
        self._malformed = 0

    def wake(self) -> None:
        """End the wait in `receive`, or else the next one."""
        os.eventfd_write(self._wakeup, 1)

    def reply(self, peer: bytes, message: Message) -> None:
        """Every token goes this way, and `send_multipart` would take longer."""
        frame = self._encode(message)  # First, so that an error leaves no message half sent.
        self._listener.send(peer, _MORE_FOLLOWS)
        self._listener.send(frame, zmq.NOBLOCK)

    def send(self, address: str, message: Message) -> None:
        """A message that cannot be sent is lost, which the protocol notices by the silence."""
        self._used_at[address] = time.monotonic()
        try:
            dealer = self._dealers.get(address) or self._connect(address)
            dealer.send(self._encode(message), zmq.NOBLOCK)
        except zmq.ZMQError:
            # After a protocol error, as with a peer that has no secret, ZeroMQ never connects
            # again. `close_idle` makes way for a new socket, since `receive` may be reading this.
            self._used_at[address] = -math.inf

    def receive(self, timeout: float) -> Iterator[tuple[bytes, Message]]:
        """The messages that have come, after waiting up to `timeout` for one or for a wake-up."""
        for socket, _ in self._poller.poll(math.ceil(timeout * 1000)):
            if isinstance(socket, int):
                os.eventfd_read(self._wakeup)
                continue
            decoder = self._orders if socket is self._listener else self._answers
            for _ in range(BURST):
                try:
                    frames = socket.recv_multipart(zmq.NOBLOCK)
                    message = decoder.decode(frames[-1])
                except zmq.Again:
                    break
                except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                    self._note_malformed(error)
                else:
                    yield frames[0], message
                if not sockets.has_message(socket):
                    break

    def close_idle(self, now: float) -> None:
        for address in [a for a, at in self._used_at.items() if now - at > IDLE_SECONDS]:
            del self._used_at[address]
            if dealer := self._dealers.pop(address, None):
                self._poller.unregister(dealer)
                dealer.close()

    def _note_malformed(self, error: Exception) -> None:
        """Logs the 1st, 2nd, 4th and so on, so that a broken peer cannot fill the disk."""
        self._malformed += 1
        if self._malformed.bit_count() == 1:
            # Not its repr, which for a UnicodeDecodeError quotes the message.
            log.warning("dropped malformed message number %d: %.200r", self._malformed, str(error))

    def _connect(self, address: str) -> sockets.Socket:
        dealer = sockets.dealer(self._context, Address.parse(address), self._secret)
        self._dealers[address] = dealer
        self._poller.register(dealer, zmq.POLLIN)
        dealer.connect(f"tcp://{address}")
        return dealer
