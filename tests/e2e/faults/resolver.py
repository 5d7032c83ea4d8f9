"""`baton`, for which names that end in `.test` mean the address in the file $BATON_TEST_HOSTS."""

import os
import socket
from pathlib import Path

if __name__ == "__main__":
    from baton.cli import app

    resolve, hosts = socket.getaddrinfo, Path(os.environ["BATON_TEST_HOSTS"])

    def getaddrinfo(host, *arguments, **options):
        host = hosts.read_text() if str(host).endswith(".test") else host
        return resolve(host, *arguments, **options)

    socket.getaddrinfo = getaddrinfo
    app()
