"""A worker process: the engine loop and what is served beside it."""
