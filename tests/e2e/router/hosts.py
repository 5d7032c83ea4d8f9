"""`baton`, with the name `workers.test` resolved from the file in $BATON_TEST_HOSTS.

The file holds a JSON list of addresses, or the number of an error of `getaddrinfo`.
"""

import json
import os
import socket
from pathlib import Path

from baton.cli import app

NAME = "workers.test"
_resolve = socket.getaddrinfo


def _from_file(host, *arguments, **options):
    if host != NAME:
        return _resolve(host, *arguments, **options)
    answer = json.loads(Path(os.environ["BATON_TEST_HOSTS"]).read_text())
    if isinstance(answer, int):
        raise socket.gaierror(answer, "the name server says no")
    return [entry for address in answer for entry in _resolve(address, *arguments, **options)]


if __name__ == "__main__":
    socket.getaddrinfo = _from_file
    app()
