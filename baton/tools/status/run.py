"""Prints one snapshot, or keeps a table up to date until Ctrl-C."""

import sys
import time
from contextlib import closing, suppress

import msgspec
from rich.console import Console
from rich.live import Live

from baton.tools.status.settings import StatusSettings
from baton.tools.status.snapshot import RouterClient
from baton.tools.status.view import plain, render

REFRESH_SECONDS = 1.0
PIPE_WIDTH = 200
"""So that a row stays one line for grep."""


def run_status(settings: StatusSettings) -> None:
    with closing(RouterClient(settings.url, settings.admin_key)) as router:
        snapshot, console = router.snapshot(), Console()
        if settings.json:
            print(msgspec.json.encode(snapshot).decode())
        elif not (sys.stdout.isatty() and console.is_interactive):
            Console(width=PIPE_WIDTH).print(render(snapshot))
        elif settings.once:
            console.print(render(snapshot))
        else:
            live = Live(render(snapshot), console=console, auto_refresh=False)
            with suppress(KeyboardInterrupt), live:
                _follow(router, live)


def _follow(router: RouterClient, live: Live) -> None:
    while True:
        live.refresh()
        time.sleep(REFRESH_SECONDS)
        try:
            live.update(render(router.snapshot()))
        except OSError as error:  # A router may be restarting, and old figures would mislead.
            live.update(plain(f"{error}. Trying again"))
