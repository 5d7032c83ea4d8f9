"""The values that `baton plan` ends with."""

import pytest

from baton.tools.plan.launch import ROUTER_FLAGS, WORKER_FLAGS, helm_values
from baton.tools.plan.settings import PlanSettings
from common.settings import WorkerSettings, check_ranks
from tests.helm.helm import render
from tests.helm.test_render import parse
from tests.unit.baton.plan.test_answer import FLAGS, LAYOUTS

EVERY_FLAG = FLAGS | {
    "quantization": "fp8",
    "kv_tokens": 50_000,
    "max_model_len": 9000,
    "max_running_requests": 99,
    "admission": "learned",
    "clip_max_new_tokens": 77,
    "reserved_decode_tokens": 0,
    "local_prefill_tokens": 0,
}


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_the_chart_deploys_a_plan(layout):
    settings = PlanSettings("org/m", 64, kv_store_gb=500, **EVERY_FLAG)

    manifest = render(**helm_values(settings, layout))

    for role in ["decode"] if layout.colocated else ["prefill", "decode"]:
        check_ranks(worker := WorkerSettings(**parse(manifest.container(role))))
        assert worker.layout == getattr(layout, f"{role}_ranks")
        assert worker.kv_store and worker.itl_target_ms == layout.itl_target_ms
        for name in WORKER_FLAGS:
            assert getattr(worker, name) == getattr(settings, name)
    router = parse(manifest.container("router"))
    for name in (*ROUTER_FLAGS, "ttft_target_ms"):
        assert router[name] == getattr(settings, name)
