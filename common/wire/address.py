"""Host and port, as users write them."""

import socket
from ipaddress import ip_address
from typing import NamedTuple
from urllib.parse import urlsplit


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Read `host:port`, `http://host:port` or `[::1]:port`."""
        problem = ValueError(f"{text!r} is not an address: write host:port, or [::1]:port for IPv6")
        text = text.strip()
        try:
            url = urlsplit(text if "://" in text else f"http://{text}")
            host, port = url.hostname, url.port
        except ValueError:
            raise problem from None
        extras = url.path.strip("/") or url.query or url.fragment or url.username
        if url.scheme != "http" or extras or not host or not port:
            raise problem
        return cls(host, port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def family_of(host: str) -> socket.AddressFamily:
    """A name counts as IPv4."""
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def is_this_machine(host: str) -> bool:
    """Whether connecting to this host reaches whichever machine one is on. No name is looked up."""
    try:
        address = ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def resolve(host: str) -> str:
    try:
        found = socket.getaddrinfo(host, None, family_of(host))
    except OSError as error:
        raise ValueError(f"cannot resolve {host}: {error.strerror}") from None
    return str(found[0][4][0])
