"""The store's tier and the router's index of it. tests/simulation has them at work."""

from types import SimpleNamespace

import pytest
from msgspec.structs import fields, replace

from baton.sim.stand_in import stand_in_info
from baton.worker.ranks.start import Assignment
from baton.worker.ranks.store import part_name, with_host_cache
from common.kvcache.prefix import PrefixCache
from common.kvcache.spec import CacheSpec, KVSpec, RankShare
from common.kvcache.store import StoreAnswer, StoreTier
from common.runner import memory_limit
from common.settings import WorkerSettings
from common.wire.messages import StoreChanges, StoreState
from router.core.store import StoreIndex

INFO = stand_in_info("decode", "model", 4)
A, B, C = (bytes([number]) * 16 for number in range(3))


class Rig:
    def __init__(self):
        self.cache, self.jobs = PrefixCache(), []
        self.cache.add_host_tier(8, lambda copy: copy.done())
        self.tier = StoreTier(self.cache.host, "", 2, lambda *job: self.jobs.append(job))
        self.tier.tick(0.0)
        self.end("find")

    def end(self, kind, held=False, fails=False):
        job, ended = self.jobs.pop(0)
        assert job.kind == kind
        ended(None if fails else StoreAnswer([held] * len(job.keys), 100), 0.0)
        return job


def test_a_flush_waits_for_the_upload_in_flight_and_discards_the_load():
    rig, cleared = Rig(), []
    rig.cache.host.save([A], [0], lambda: None)
    rig.end("find")
    rig.tier.load([B], lambda held, now: None, 0.0)

    rig.cache.flush()
    rig.tier.clear(cleared.append)

    assert [job.kind for job, _ in rig.jobs] == ["save", "load"]
    rig.end("save", held=True)
    rig.end("load", held=True)
    assert (rig.cache.has(B), rig.tier.up, cleared) == (False, False, [])
    rig.end("clear")
    assert (rig.tier.up, cleared) == (True, [True])


def test_a_removal_follows_the_upload_in_flight_and_is_repeated_when_the_store_is_back():
    rig = Rig()
    rig.cache.host.save([A], [0], lambda: None)
    rig.end("find")
    rig.tier.remove([A, B])
    rig.end("save", held=True)
    rig.end("remove", fails=True)
    assert not rig.jobs
    rig.tier.tick(1.0)
    rig.end("find")
    assert rig.end("remove").keys == [A, B]
    assert (rig.tier.take_changes(4).missing, rig.jobs) == ([A, B], [])


def test_a_store_that_missed_a_flush_is_emptied_before_it_is_used_again():
    rig, cleared = Rig(), []
    rig.tier.clear(cleared.append)
    rig.end("clear", fails=True)
    rig.tier.tick(1.0)
    rig.end("find")
    assert (rig.tier.up, cleared) == (False, [False])
    rig.end("clear")
    assert rig.tier.up


@pytest.mark.parametrize("name", [field.name for field in fields(INFO.compatibility)])
def test_everything_that_keeps_workers_apart_but_the_transport_keeps_their_pages_apart(name):
    tier, weights, spaces = Rig().tier, INFO.compatibility, set()
    value = getattr(weights, name)
    for each in value, value + ("x" if isinstance(value, str) else 1):
        tier.set_weights(replace(weights, **{name: each}))
        spaces.add(tier.space)
    assert len(spaces) == (1 if name == "transport" else 2)


def test_ranks_share_a_part_only_if_they_hold_the_same_layers_and_heads():
    def parts(kind, *shares):
        return {part_name(CacheSpec.of([kind] * 4).layout(4, 2, share)) for share in shares}

    ranks = RankShare(), RankShare(0, 2), RankShare(1, 2)
    stages = RankShare(layers=range(2)), RankShare(layers=range(2, 4))
    assert len(parts(KVSpec(2, 8), *ranks, *stages)) == 5
    assert len(parts(KVSpec(1, 8, latent=True), *ranks)) == 1


def test_a_default_host_cache_that_the_container_has_no_room_for_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(memory_limit, "CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text("2000000000\n")
    (tmp_path / "memory.stat").write_text("anon 1400000000\nfile 600000000\nshmem 500000000\n")
    assignment = Assignment("decode", WorkerSettings("model", kv_store="store:1"), "", 0, b"")
    with pytest.raises(ValueError, match=r"takes 1 GB, and 0\.1 are available.*--host-cache-gb"):
        with_host_cache(assignment, "cpu")


def test_the_router_counts_a_stored_prefix_only_for_workers_that_would_load_it():
    def tokens(state):
        return index.tokens(SimpleNamespace(store=state, info=INFO), keys)

    index, state, keys = StoreIndex(1000), StoreState("space", 3, 0.5), [A, B, C]
    index.apply(StoreChanges(state, keys, []))
    others = replace(state, cost=1.0), replace(state, space="other"), None
    assert [tokens(each) for each in (state, *others)] == [12, 0, 0, 0]
    index.apply(StoreChanges(state, [bytes([9]) * 16], []))  # The store has room for three.
    assert tokens(state) == 8
    index.apply(StoreChanges(state, [], [B]))
    assert tokens(state) == 4
    index.apply(StoreChanges(state, [], [], cleared=True))
    assert (tokens(state), bool(index)) == (0, False)
