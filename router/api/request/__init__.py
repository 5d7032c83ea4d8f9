"""Chat and completion requests. Every other generating route is translated into one of these."""
