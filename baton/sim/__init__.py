"""The real router core and schedulers on simulated time."""
