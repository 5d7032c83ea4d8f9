"""Closes to other machines the ports that a library has opened, without any privilege.

Mooncake and gloo ask nobody who connects for a key, and Mooncake listens on every interface. A
listening socket that is bound to the loopback device afterwards takes no packet from another.
"""

import logging
import os
import socket
import struct
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from ipaddress import IPv6Address, ip_address
from pathlib import Path

from common.wire.address import Address

OPEN_VARIABLE = "BATON_ALLOW_OPEN_PORTS"
EXPEL_SECONDS = 10.0

_ESTABLISHED, _SYN_RECEIVED, _CLOSE_WAIT, _LISTEN = 1, 3, 8, 10
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY = 4, 20
_TABLES = Path("/proc/self/net/tcp"), Path("/proc/self/net/tcp6")

log = logging.getLogger(__name__)


def left_open() -> bool:
    """Whether the user has chosen to leave them open, which some sandboxes' kernels require."""
    return os.environ.get(OPEN_VARIABLE) == "1"


def check_kernel() -> None:
    """Raise unless ports can be closed. It tests that, since a sandbox may ignore the option."""
    if left_open():
        return
    others = [name for _, name in socket.if_nameindex() if name != "lo"]
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as caller:
        _bind_to_device(listener, others[0] if others else "lo")
        caller.settimeout(1)
        if others and not caller.connect_ex(listener.getsockname()):
            raise _cannot_close("it ignores SO_BINDTODEVICE on a listening socket")


def listening() -> set[Address]:
    """Where this process takes TCP connections."""
    return {_address(each.getsockname()) for each in _own_sockets() if _listens(each)}


def take_no_more_from_outside(addresses: Collection[Address]) -> None:
    """Other machines can no longer connect to these listeners. Their connections stay."""
    if left_open():
        shown = ", ".join(map(str, addresses))
        return log.warning("%s leaves %s open to whoever can reach it", OPEN_VARIABLE, shown)
    for each in _own_sockets():
        if _listens(each) and _address(each.getsockname()) in addresses:
            _bind_to_device(each, "lo")
            # A connection that is half open can still be completed, so let those lapse soon.
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_SYNCNT, 1)
            send_unpaced(each)


def close_to_other_machines(addresses: Collection[Address], keep: Collection[Address] = ()) -> None:
    """Returns when no other machine has a connection to these listeners, or can make one.

    Connections that come from one of `keep` stay.
    """
    take_no_more_from_outside(addresses)
    if left_open():
        return
    deadline, clean_looks = time.monotonic() + EXPEL_SECONDS, 0
    while clean_looks < 2:  # The kernel's table may skip a row that changes while it is read.
        strangers = set(_callers_from_outside(addresses)) - set(keep)
        clean_looks = 0 if strangers else clean_looks + 1
        if strangers and time.monotonic() > deadline:
            raise ValueError(
                f"{min(strangers).host} connected while this process was closing its ports, and "
                "does not let go: find out what runs there, and start again"
            )
        if strangers:
            _disconnect(strangers)
            time.sleep(0.01)


def send_unpaced(listener: socket.socket) -> None:
    """Turn BBR off for loopback connections, where its timers can cost as much as the copying."""
    with suppress(OSError):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


def own_connections() -> list[Address]:
    """This process's ends of its TCP connections."""
    return [_address(each.getsockname()) for each in _own_sockets() if not _listens(each)]


def comes_from_own_user(connection: socket.socket) -> bool:
    """Whether the other end of a connection over IPv4's loopback belongs to this user."""
    (host, port), (own_host, own_port) = connection.getpeername(), connection.getsockname()
    # The structures are nlmsghdr, inet_diag_req_v2 and inet_diag_msg, as in sock_diag(7).
    ends = struct.pack("!HH16s16s", port, own_port, *map(socket.inet_aton, (host, own_host)))
    query = struct.pack("=BBxxi36sIq", socket.AF_INET, socket.IPPROTO_TCP, -1, ends, 0, -1)
    header = struct.pack("=IHHII", 16 + len(query), _SOCK_DIAG_BY_FAMILY, 1, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(header + query)
        answer = kernel.recv(4096)
    if struct.unpack_from("=H", answer, 4)[0] != _SOCK_DIAG_BY_FAMILY:
        return False
    user, inode = struct.unpack_from("=II", answer, 80)
    # A socket that has been closed has no inode, and may be shown as root's.
    return bool(answer[17] == _ESTABLISHED and inode and user == os.geteuid())


def check_own_user_is_known() -> None:
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as connection,
        listener.accept()[0],
        suppress(OSError),
    ):
        if left_open() or comes_from_own_user(connection):
            return
    raise _cannot_close("it does not tell whose a socket is (CONFIG_INET_TCP_DIAG)")


def _cannot_close(reason: str) -> ValueError:
    return ValueError(
        f"this kernel cannot close the KV pool to other machines: {reason}. Use Linux 5.7 or "
        f"later. In a sandbox whose ports nobody else can reach, set {OPEN_VARIABLE}=1"
    )


def _bind_to_device(listener: socket.socket, device: str) -> None:
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device.encode())
    except OSError as error:
        raise _cannot_close(f"SO_BINDTODEVICE: {error.strerror}") from None


def _own_sockets() -> Iterator[socket.socket]:
    """A duplicate of each TCP socket, which is closed when the next is asked for."""
    for descriptor in os.listdir("/proc/self/fd"):
        try:
            # Closing a duplicate of any other file would release the process's locks on it.
            if not os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                continue
            duplicate = os.dup(int(descriptor))
        except OSError:  # Another thread has closed it.
            continue
        try:
            each = socket.socket(fileno=duplicate)
        except OSError:
            os.close(duplicate)
            continue
        with each:
            if each.family in (socket.AF_INET, socket.AF_INET6) and each.type == socket.SOCK_STREAM:
                yield each


def _listens(each: socket.socket) -> bool:
    return bool(each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))


def _disconnect(callers: Collection[Address]) -> None:
    for each in _own_sockets():
        with suppress(OSError):
            if _address(each.getpeername()) in callers:
                each.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                each.shutdown(socket.SHUT_RDWR)


def _callers_from_outside(listeners: Collection[Address]) -> Iterator[Address]:
    """Includes connections that have not been accepted yet, which only the kernel's table has."""
    hosts = {address.port: ip_address(address.host) for address in listeners}
    for table in filter(Path.exists, _TABLES):
        for row in table.read_text().splitlines()[1:]:
            _, ours, theirs, state, _, _, _, _, _, inode, *_ = row.split()
            host = hosts.get(int(ours[-4:], 16))
            if host is None or int(state, 16) == _LISTEN:
                continue
            if not host.is_unspecified and str(host) != _from_table(ours).host:
                continue
            alive = int(state, 16) in (_ESTABLISHED, _SYN_RECEIVED, _CLOSE_WAIT) or int(inode)
            if alive and not ip_address((caller := _from_table(theirs)).host).is_loopback:
                yield caller


def _from_table(text: str) -> Address:
    host, port = text.split(":")
    words = [int(host[at : at + 8], 16) for at in range(0, len(host), 8)]
    packed = b"".join(word.to_bytes(4, sys.byteorder) for word in words)
    return _address((str(ip_address(packed)), int(port, 16)))


def _address(name: tuple[str, int]) -> Address:
    """An IPv6 socket spells IPv4 addresses its own way."""
    host = ip_address(name[0].partition("%")[0])
    return Address(str((isinstance(host, IPv6Address) and host.ipv4_mapped) or host), name[1])
