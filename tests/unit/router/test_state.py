"""The last weight updates in a router's --state-dir."""

import pytest

from common.wire.info import LastUpdate
from router.weight_update.state import read_updates, save_update


def update(serial):
    return LastUpdate(serial, f"checkpoint {serial}", "0")


def test_a_later_update_replaces_only_earlier_ones_of_its_model(tmp_path):
    for name, serial in ("a/b", 9), ("other", 5), ("a/b", 10):
        save_update(tmp_path, name, update(serial))
    assert sorted(read_updates(tmp_path)) == [("a/b", update(10)), ("other", update(5))]

    save_update(tmp_path, "a/b", update(9))
    assert ("a/b", update(10)) in read_updates(tmp_path)


def test_a_damaged_file_is_named(tmp_path):
    save_update(tmp_path, "model", update(1))
    [path] = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-3])

    with pytest.raises(ValueError, match=path.name):
        read_updates(tmp_path)
