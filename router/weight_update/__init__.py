"""Weight updates of a running fleet, with the routes and fields of SGLang."""
