"""`baton bench`: load on a server, the router's capacity, and the speed of the KV hand-off."""
