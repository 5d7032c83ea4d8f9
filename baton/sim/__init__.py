"""The real router core and the real engine, on simulated time.

The planner (`baton/tools/plan/fleet.py`) adds devices and links that only take time. The fault
simulation (`tests/simulation/`) adds ones that move data, and that fail.
"""
