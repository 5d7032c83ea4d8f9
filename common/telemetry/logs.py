"""One log format for every process. Prompts and outputs are never logged."""

import logging
from typing import Literal

LogLevel = Literal["debug", "info", "warning", "error"]


def configure_logging(process: str, level: LogLevel) -> None:
    logging.basicConfig(
        level=level.upper(),
        format=f"%(asctime)s {process} %(levelname)s %(message)s",
        datefmt="%H:%M:%S",
        force=True,
    )
    for talkative in ("httpx", "httpx2", "httpcore", "uvicorn", "zmq.auth"):
        logging.getLogger(talkative).setLevel(logging.WARNING)
