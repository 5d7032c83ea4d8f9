"""The HTTP API. `app` has the routes, and `generation` follows a request through them."""
