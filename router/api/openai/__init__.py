"""OpenAI's routes: their bodies and their answers."""
