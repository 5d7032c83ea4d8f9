"""Streams through two prefill and two decode workers while a random one fails every few seconds.

Prints the figures as JSON, and exits with 1 if a stream failed or was wrong, if anything leaked,
or if no fault touched a stream.
The seed fixes the requests and the random choice of faults, but not their timing.
Further flags, written as --name=value, go to every worker.
"""

import argparse
import json
import math
import os
import sys
from contextlib import redirect_stdout

from common.loader.checkpoint import fetch
from tests.chaos import network
from tests.chaos.run import HALF_PRECISION_TOLERANCE, MUST_BE_ZERO, run
from tests.support.models import tiny_model
from tests.support.reference import TIE

DEVICE_FLAGS = {"cpu": {}, "cuda": {"transport": "ipc", "memory_fraction": 0.2}}


def parse():
    parser = argparse.ArgumentParser(
        "python -m tests.chaos", description=__doc__, allow_abbrev=False
    )
    for flag, kind, default, meaning in [
        ("--streams", int, 2000, "streams to run among faults"),
        ("--seconds", float, math.inf, "begin no more streams after this long"),
        ("--round", int, 250, "streams between two counts of leaked pages"),
        ("--at-once", int, 32, "streams open at a time"),
        ("--distinct", int, 200, "different requests, each run undisturbed first"),
        ("--longest-prompt", int, 400, "in tokens"),
        ("--longest-output", int, 200, "in tokens"),
        ("--interval", float, 3.0, "mean seconds between faults"),
        ("--seed", int, 0, "for the requests and the faults"),
        ("--log", str, os.devnull, "a file for the faults and every process's output"),
    ]:
        parser.add_argument(flag, type=kind, default=default, help=f"{meaning} ({default})")
    parser.add_argument("--model", help="a folder or a hub name (a tiny random Llama)")
    parser.add_argument("--device", choices=DEVICE_FLAGS, default="cpu")
    parser.add_argument(
        "--tolerance",
        type=float,
        help="how far a token's score may fall below the best "
        f"({TIE} in float32, else {HALF_PRECISION_TOLERANCE})",
    )
    parser.add_argument(
        "--partition",
        action="store_true",
        help="give each worker a network namespace, and cut links instead of harming processes",
    )
    options, others = parser.parse_known_args()
    flags = {"device": options.device, "kv_tokens": 16384} | DEVICE_FLAGS[options.device]
    for other in others:
        name, equals, value = other.removeprefix("--").partition("=")
        if not equals:
            parser.error(f"write a worker's flag as --name=value, not as {other}")
        flags[name.replace("-", "_")] = value
    if flags.get("load_format") == "dummy":
        parser.error("transformers cannot judge dummy weights")
    return options, flags


def main():
    options, flags = parse()
    model = fetch(options.model, None, weights=True) if options.model else tiny_model()
    if options.partition and not network.inside():
        os.environ["HF_HUB_OFFLINE"] = "1"
        network.run_again_in_a_namespace()
    with open(options.log, "w", buffering=1) as log, redirect_stdout(log):
        figures = run(options, model, flags)
    print(json.dumps(figures, indent=2))
    if not figures["failovers"]:
        sys.exit("error: no fault touched a stream: raise --round, or lower --interval")
    sys.exit(any(figures[name] for name in MUST_BE_ZERO))


main()
