"""`baton status`: the fleet as one router sees it."""
