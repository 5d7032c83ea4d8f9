"""Commands beside serving. Nothing on a request's path imports them."""
