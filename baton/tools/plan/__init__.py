"""`baton plan`: the real router and schedulers on simulated time, to divide a fleet."""
