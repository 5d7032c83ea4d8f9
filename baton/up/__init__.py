"""`baton up`: a whole cluster on one machine, started, watched and stopped together."""
