"""Puts the two roles together: each one's policy, with its side of the hand-off."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from random import SystemRandom

from baton.worker.ranks.lead import Lead
from baton.worker.ranks.rank import Rank
from common.kvcache.pages import PagePool
from common.scheduler.policy import Policy
from common.scheduler.requests import Roster
from common.wire.info import Compatibility, Role
from common.wire.messages import PROTOCOL_VERSION
from common.worker.loop import Loop
from common.worker.messenger import Messenger
from common.worker.settings import WorkerSettings
from decode_node.learned import ESTIMATES
from decode_node.scheduler import DecodePolicy
from decode_node.speculation import make_speculator
from kvtransfer.receiver import PullSetup, Read
from kvtransfer.sender import LeaseSetup
from prefill_node.scheduler import PrefillPolicy, band_ends


@dataclass(frozen=True)
class Parts:
    settings: WorkerSettings
    rank: Rank
    lead: Lead
    messenger: Messenger
    loop: Loop
    pool: PagePool
    roster: Roster

    @property
    def compatibility(self) -> Compatibility:
        """It describes whole pages, so workers pair whatever their numbers of ranks."""
        return Compatibility(
            protocol=PROTOCOL_VERSION,
            transport=self.rank.transport,
            checkpoint=self.rank.loaded.checkpoint,
            weight_version=self.settings.weight_version,
            dtype=str(self.rank.loaded.dtype).removeprefix("torch."),
            kv_dtype=self.settings.kv_dtype,
            quantization=self.settings.quantization,
            page_size=self.pool.page_size,
            page_bytes=self.rank.layout.page_bytes,
            draft=self.rank.loaded.draft,
        )


def make_roles(parts: Parts) -> Callable[[Compatibility], dict[Role, Policy]]:
    """Returns how to get the policies for some weights. They are the same objects each time."""
    digest = parts.compatibility.digest()
    prefill, decode = _prefill_policy(parts, digest), _decode_policy(parts, digest)

    def policies(compatibility: Compatibility) -> dict[Role, Policy]:
        prefill.lessor.expect(compatibility.digest())
        decode.puller.expect(compatibility.digest())
        return {"prefill": prefill, "decode": decode}

    return policies


def _prefill_policy(parts: Parts, digest: str) -> PrefillPolicy:
    mooncake, layers = parts.rank.mooncake, parts.rank.layout.layers
    bands = parts.settings.transfer_bands or (1 if parts.rank.transport == "ipc" else 4)
    leases = LeaseSetup(
        mooncake.segment,
        mooncake.base,
        parts.pool.total,
        digest,
        parts.messenger.reply,
        SystemRandom(),
        parts.lead.pools,
    )
    return PrefillPolicy(parts.pool, parts.roster, leases, band_ends(layers, bands))


def _decode_policy(parts: Parts, digest: str) -> DecodePolicy:
    settings, limits = parts.settings, parts.rank.loaded.limits

    def ended(read: Read, ok: bool) -> None:
        parts.loop.post(partial(policy.puller.read_ended, read, ok))

    send, start = parts.messenger.send, partial(parts.lead.read, ended=ended)
    policy = DecodePolicy(
        parts.pool,
        parts.roster,
        limits,
        ESTIMATES[settings.admission](
            settings.clip_max_new_tokens, settings.reserved_decode_tokens
        ),
        PullSetup(parts.rank.layout, digest, settings.transfer_timeout, send, start),
        settings.yield_to_prefill_ms / 1000,
        make_speculator(settings.speculative, settings.draft_tokens, parts.pool, limits.max_rows),
        settings.yield_always,
    )
    return policy
