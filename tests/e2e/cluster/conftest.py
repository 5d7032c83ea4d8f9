import pytest

from tests.support.fleet import Fleet


@pytest.fixture(scope="session")
def shared_pair():
    # Chunks that are no multiple of the page, so that most prompts are offered in uneven parts.
    with Fleet(page_size=16, chunk_tokens=200).start() as cluster:
        yield cluster


@pytest.fixture
def pair(shared_pair):
    """One prefill worker, one decode worker and a router, for tests that harm none of them."""
    yield shared_pair
    shared_pair.let_go()
    shared_pair.wait_idle()
