"""`baton` with more switches.

fail_assign  writing weights fails after the first layer
hold_check   checking an update's tensors waits
hold_load    writing weights waits
overflow     steps compute NaNs from their first layer on, and leave them in the KV pool
"""

import os

from tests.e2e.faults.saboteur import FOLDER_VARIABLE, Switches, sabotage

if __name__ == "__main__":
    from baton.cli import app
    from common.loader.parameters import Slot
    from common.models.decoder import Decoder

    switches, write = Switches(os.environ[FOLDER_VARIABLE]), Slot.write

    def faulty_write(self, weights):
        if switches.marked("fail_assign") and ".layers.1." in self.sources[0].name:
            raise RuntimeError("out of memory")
        switches.hold_while(lambda: switches.marked("hold_load"))
        write(self, weights)

    def held_check(self, weights):
        switches.hold_while(lambda: switches.marked("hold_check"))
        check(self, weights)

    def faulty_forward(self, x, *more):
        return forward(self, x * float("nan") if switches.marked("overflow") else x, *more)

    check, forward = Slot.check, Decoder.forward
    Slot.write, Slot.check, Decoder.forward = faulty_write, held_check, faulty_forward
    sabotage(switches)
    app()
