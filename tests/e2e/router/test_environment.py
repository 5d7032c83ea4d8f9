"""Whoever sets a variable to close a server gets a closed server, or none."""

import pytest


def statuses(router, *keys):
    headers = [{"Authorization": f"Bearer {key}"} if key else {} for key in keys]
    return [router.http.get("/v1/models", headers=each).status_code for each in headers]


@pytest.mark.parametrize(
    "variables",
    [{"VLLM_API_KEY": "x"}, {"SGLANG_API_KEY": "x"}, {"VLLM_API_KEY": "x", "BATON_API_KEY": "x"}],
)
def test_the_variables_of_other_servers_close_the_router(rig, variables):
    router = rig.unstarted(rig.worker())
    router.env |= variables
    router.start().wait_ready()
    assert statuses(router, "x", "y", None) == [200, 401, 401]


def test_the_flag_outranks_the_variables_and_an_unread_one_is_logged(rig):
    router = rig.unstarted(rig.worker(), api_key="flag")
    router.env |= {"BATON_API_KEY": "x", "BATON_ADMIN_KEY": "admin", "BATON_HOST": "0.0.0.0"}
    router.start().wait_ready()
    assert statuses(router, "flag", "x", None) == [200, 401, 401]
    assert [line for line in router.log if "BATON_HOST has no effect" in line]
