"""What all routes share: connections, limits, bodies, keys and errors."""
