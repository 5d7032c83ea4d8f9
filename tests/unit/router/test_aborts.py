"""Aborts can overtake the requests that they name, while those wait for their turn."""

from unittest.mock import Mock

from router.api.aborts import SPARE_ABORTS, AbortRequest, Aborts


def test_an_abort_is_kept_for_each_request_that_may_be_open():
    count = 2 * SPARE_ABORTS
    aborts, choices = Aborts(Mock(), None, count), [Mock() for _ in range(3)]
    for number in range(count):
        aborts.abort(AbortRequest(str(number)))
    for choice, number in zip(choices, (0, count - 1, count), strict=True):
        aborts.watch(Mock(choices=[choice], ids_of=Mock(return_value=[str(number)])), 0)
    assert [choice.end_early.called for choice in choices] == [True, True, False]
