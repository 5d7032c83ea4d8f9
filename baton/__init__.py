"""The commands, and the assembly of a worker from engine, policies and transfer."""
