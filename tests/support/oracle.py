"""`baton`, with draft tokens that a test dictates. It logs those that a draft head makes by itself.

The file in $BATON_TEST_ORACLE maps a request's seed to the tokens to draft at each position.
"""

import json
import os
from pathlib import Path

from tests.e2e.faults.saboteur import FOLDER_VARIABLE, Switches, sabotage

VARIABLE = "BATON_TEST_ORACLE"


def dictated(seed, position, count):
    tokens = json.loads(Path(os.environ[VARIABLE]).read_text()).get(str(seed))
    return tokens and tokens[position : position + count]


def install():
    from common.spec_decode.drafter import Drafter
    from decode_node.speculation import NgramProposer

    def look_up(self, sequence, most):
        told = dictated(sequence.sampling.seed, len(sequence.tokens), most)
        return real_look_up(self, sequence, most) if told is None else told

    def draft_by_head(self, step, *ways):
        real_draft(self, step, *ways)
        for draft in step.drafts:
            seed, position = step.samplings[draft.row].seed, step.starts[draft.first_row]
            places = slice(draft.first_row, draft.first_row + draft.tokens)
            print("drafted", json.dumps([seed, position, step.tokens[places]]), flush=True)
            step.tokens[places] = dictated(seed, position, draft.tokens) or step.tokens[places]

    real_look_up, real_draft = NgramProposer.draft, Drafter.draft
    NgramProposer.draft, Drafter.draft = look_up, draft_by_head


def drafts_in(log, seed):
    """Positions, each with the tokens that the head drafted from there on."""
    lines = [json.loads(line.split(" ", 1)[1]) for line in log if line.startswith("drafted ")]
    return [(position, tokens) for its, position, tokens in lines if its == seed]


if __name__ == "__main__":
    from baton.cli import app

    install()
    if FOLDER_VARIABLE in os.environ:
        sabotage(Switches(os.environ[FOLDER_VARIABLE]))
    app()
