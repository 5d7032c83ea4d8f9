"""The `baton` command, with a worker that tells routers of another GPU than the one it is on."""

from baton.cli import app
from baton.worker.ranks.rank import Rank

if __name__ == "__main__":
    Rank.device_name = "another GPU"
    app()
