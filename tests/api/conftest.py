import pytest

from tests.support import processors
from tests.support.cluster import Cluster
from tests.support.models import tiny_model
from tests.text.families import HERMES


@pytest.fixture(scope="session")
def shared_api(tmp_path_factory):
    template = tmp_path_factory.mktemp("api") / "template.jinja"
    template.write_text(HERMES)
    cluster = Cluster(tiny_model(), page_size=16, logits_processor=processors.FLAGS)
    with cluster.start(chat_template=template):
        yield cluster


@pytest.fixture
def api(shared_api):
    """A prefill worker, a decode worker and a router whose template knows tools."""
    yield shared_api
    shared_api.wait_idle()
    assert not [line for node in shared_api.nodes for line in node.log if "Traceback" in line]
