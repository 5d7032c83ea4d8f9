import pytest

from tests.support import processors
from tests.support.fleet import Fleet
from tests.unit.router.text.families import HERMES


@pytest.fixture(scope="session")
def shared_api(tmp_path_factory):
    template = tmp_path_factory.mktemp("api") / "template.jinja"
    template.write_text(HERMES)
    cluster = Fleet(page_size=16, chunk_tokens=512, logits_processor=processors.FLAGS)
    with cluster.start(chat_template=template):
        yield cluster


@pytest.fixture
def api(shared_api):
    """A prefill worker, a decode worker and a router whose template knows tools."""
    yield shared_api
    shared_api.let_go()
    shared_api.wait_idle()
    assert not [line for node in shared_api.nodes for line in node.log if "Traceback" in line]
