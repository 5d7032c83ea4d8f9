"""The HTTP API. `router.app` lists the routes, and `generation` follows a request."""
