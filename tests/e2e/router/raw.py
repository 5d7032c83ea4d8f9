"""HTTP by hand, for what no client library will do."""

import http.client
import json
import socket
from pathlib import Path


def connect(router, receive_buffer=None):
    connection = socket.socket()
    connection.settimeout(30)
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.connect(("127.0.0.1", router.port))
    return connection


def head(length, *headers):
    lines = ["POST /v1/completions HTTP/1.1", "Host: router", *headers]
    lines += [] if length is None else [f"Content-Length: {length}"]
    return "\r\n".join([*lines, "", ""]).encode()


def request(*headers, **fields):
    body = json.dumps(fields).encode()
    return head(len(body), *headers) + body


def response(connection):
    answer = http.client.HTTPResponse(connection)
    answer.begin()
    return answer


def is_all_read(connection):
    """Whether the router has taken everything that was sent out of the kernel's queues."""
    ports = {f"{port:04X}" for _, port in (connection.getsockname(), connection.getpeername())}
    sockets = map(str.split, Path("/proc/net/tcp").read_text().splitlines()[1:])
    queues = {row[4] for row in sockets if {row[1][-4:], row[2][-4:]} == ports}
    return queues == {"00000000:00000000"}
