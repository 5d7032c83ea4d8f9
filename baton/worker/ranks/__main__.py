"""A rank that its host's first one has started, and whose assignment comes on standard input."""

import signal
import sys

from baton.worker.ranks.start import read_assignment

if __name__ == "__main__":
    # Ctrl-C reaches the whole process group, and is for the parent to act on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    assignment = read_assignment()
    from baton.worker.process import run_rank

    try:
        run_rank(assignment)
    except (ValueError, OSError) as error:
        sys.exit(f"error: rank {assignment.rank}: {error}")
