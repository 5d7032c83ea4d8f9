import pytest

from tests.e2e.doctor.machine import Machine


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)
