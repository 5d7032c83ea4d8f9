"""What all routes share: the application, connections, bodies, keys and errors."""
