"""Puts the two roles together: each one's policy, with its side of the hand-off."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from random import SystemRandom

from baton.worker.ranks.lead import Lead
from baton.worker.ranks.rank import Rank
from common.kvcache.pages import PagePool
from common.scheduler.policy import RoleScheduler
from common.scheduler.requests import RequestTable
from common.settings import WorkerSettings
from common.wire.info import Compatibility, Role
from common.wire.messages import PROTOCOL_VERSION
from common.worker.engine import Loop
from common.worker.messenger import Messenger
from decode_node.learned import ESTIMATES
from decode_node.scheduler import DecodeScheduler
from decode_node.speculation import make_speculator
from kvtransfer.receiver import Read, ReceiverSetup
from kvtransfer.sender import SenderSetup
from prefill_node.scheduler import PrefillScheduler, layer_group_ends


@dataclass(frozen=True)
class Parts:
    settings: WorkerSettings
    rank: Rank
    lead: Lead
    messenger: Messenger
    loop: Loop
    pool: PagePool
    requests: RequestTable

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


def make_roles(parts: Parts) -> Callable[[Compatibility], dict[Role, RoleScheduler]]:
    """Returns how to get the policies for some weights. They are the same objects each time."""
    digest = parts.compatibility.digest()
    prefill, decode = _prefill_policy(parts, digest), _decode_policy(parts, digest)

    def policies(compatibility: Compatibility) -> dict[Role, RoleScheduler]:
        prefill.sender.expect(compatibility.digest())
        decode.receiver.expect(compatibility.digest())
        return {"prefill": prefill, "decode": decode}

    return policies


def _prefill_policy(parts: Parts, digest: str) -> PrefillScheduler:
    mooncake, layers = parts.rank.mooncake, parts.rank.layout.layers
    layer_groups = parts.settings.transfer_bands or (1 if parts.rank.transport == "ipc" else 4)
    leases = SenderSetup(
        mooncake.segment,
        mooncake.base,
        parts.pool.total,
        digest,
        parts.messenger.reply,
        SystemRandom(),
        parts.lead.pools,
    )
    return PrefillScheduler(
        parts.pool, parts.requests, leases, layer_group_ends(layers, layer_groups)
    )


def _decode_policy(parts: Parts, digest: str) -> DecodeScheduler:
    settings, limits = parts.settings, parts.rank.loaded.limits

    def ended(read: Read, ok: bool) -> None:
        parts.loop.post(partial(policy.receiver.read_ended, read, ok))

    send, start = parts.messenger.send, partial(parts.lead.read, ended=ended)
    policy = DecodeScheduler(
        parts.pool,
        parts.requests,
        limits,
        ESTIMATES[settings.admission](
            settings.clip_max_new_tokens, settings.reserved_decode_tokens
        ),
        ReceiverSetup(parts.rank.layout, digest, settings.transfer_timeout, send, start),
        settings.yield_to_prefill_ms / 1000,
        make_speculator(settings.speculative, settings.draft_tokens, parts.pool, limits.max_rows),
        settings.yield_always,
    )
    return policy
