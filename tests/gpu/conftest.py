import warnings

import pytest
import torch


@pytest.fixture
def poisoned():
    """In this mode torch fills new tensors with NaN, or with the largest integer."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*[Dd]eterministic")
        yield
    torch.use_deterministic_algorithms(False)
