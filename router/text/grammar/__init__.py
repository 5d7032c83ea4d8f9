"""From a request's schema, regex or tools to a grammar that a worker can enforce."""
