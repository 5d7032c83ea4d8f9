"""A further rank of a worker. Its host's first rank starts it, and sends its assignment."""

import signal
import sys

from baton.worker.ranks.start import read_assignment

if __name__ == "__main__":
    # Ctrl-C reaches the whole process group, and is for the parent to act on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    assignment = read_assignment()  # Before the slow imports, in case the parent dies meanwhile.
    from baton.worker.process import run_rank

    try:
        run_rank(assignment)
    except (ValueError, OSError) as error:
        sys.exit(f"error: rank {assignment.rank}: {error}")
