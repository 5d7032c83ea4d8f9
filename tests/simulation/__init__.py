"""Seeded simulation of the real router core, engine and hand-off, under faults.

Only the clock, the network, the device and the transfer engine are made up. A seed fixes the
fleet, the requests, the faults and the order of all events, so a failure can be replayed:

    python -m tests.simulation --first SEED --schedules 1 --trace
"""
