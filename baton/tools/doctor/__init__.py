"""`baton doctor`: what would keep this machine from serving, or make it slow."""
