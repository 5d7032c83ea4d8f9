"""What tests share: real-process clusters, tiny models, and the outputs of transformers."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
"""The checkout."""
