import pytest

from baton.up.placement import Machine

pytest.register_assert_rewrite("tests.support")


def pytest_collection_modifyitems(items):
    marked = [item for item in items if item.get_closest_marker("gpu")]
    if marked and not Machine.detect("auto").gpus:
        for item in marked:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU and the cuda extra"))
