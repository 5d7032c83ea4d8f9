"""`baton` with two more switches.

fail_assign  writing weights fails after the first layer
hold_load    writing weights waits
"""

import os

from tests.faults.saboteur import FOLDER_VARIABLE, Switches, sabotage

if __name__ == "__main__":
    from baton.cli import app
    from common.models.parameters import Slot

    switches, write = Switches(os.environ[FOLDER_VARIABLE]), Slot.write

    def faulty_write(self, weights):
        if switches.marked("fail_assign") and ".layers.1." in self.sources[0].name:
            raise RuntimeError("out of memory")
        switches.hold_while(lambda: switches.marked("hold_load"))
        write(self, weights)

    Slot.write = faulty_write
    sabotage(switches)
    app()
