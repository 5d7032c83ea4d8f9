"""A server for the supervisor to watch. `service.py PORT FOLDER` obeys the files in FOLDER."""

import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

port, folder = int(sys.argv[1]), Path(sys.argv[2])


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        fails = folder / ("sick" if self.path == "/health" else "loading")
        self.send_response(503 if fails.exists() else 200)
        self.end_headers()

    def log_message(self, *arguments):
        pass


if (folder / "broken").exists():
    print("error: the disk is on fire\nleaving")
    sys.exit(1)
(folder / "sick").unlink(missing_ok=True)
HTTPServer(("127.0.0.1", port), Handler).serve_forever()
