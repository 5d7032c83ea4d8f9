import pytest

from router.cluster.outbox import MAX_HELD_BYTES, Outbox


class Transport:
    def __init__(self):
        self.writes, self.closing = [], False
        self.write = self.writes.append

    def is_closing(self):
        return self.closing


def test_each_client_that_is_still_there_gets_what_was_held_in_one_write():
    outbox, one, other, gone = Outbox(), Transport(), Transport(), Transport()
    with outbox.holding():
        for transport, data in (one, b"a"), (gone, b"-"), (other, b"x"), (one, b"b"):
            outbox.write(transport, data)
        gone.closing = True
    outbox.write(one, b"c")
    assert (one.writes, other.writes, gone.writes) == ([b"ab", b"c"], [b"x"], [])


def test_much_data_is_not_held_and_keeps_its_place():
    outbox, transport, large = Outbox(), Transport(), bytes(MAX_HELD_BYTES)
    with outbox.holding():
        for data in b"a", large, b"b":
            outbox.write(transport, data)
        assert transport.writes == [b"a" + large]
    assert transport.writes == [b"a" + large, b"b"]


def test_an_error_loses_nothing_that_was_held():
    outbox, transport = Outbox(), Transport()
    with pytest.raises(KeyError), outbox.holding():
        outbox.write(transport, b"a")
        raise KeyError
    outbox.write(transport, b"b")
    assert transport.writes == [b"a", b"b"]
