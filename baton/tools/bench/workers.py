"""Asks Baton's workers what they have counted."""

from typing import Any
from urllib.parse import urlsplit

import httpx
import msgspec
from prometheus_client.parser import text_string_to_metric_families

from baton.tools.bench.client import Client
from common.wire.address import Address, is_this_machine
from common.wire.secret import Secret, http_headers


class _ListedWorker(msgspec.Struct):
    address: str
    role: str


def parse_workers(text: str) -> list[Address]:
    return list(dict.fromkeys(Address.parse(part.strip()) for part in text.split(",")))


async def listed_workers(client: Client, role: str) -> list[Address]:
    """Empty if the server is not Baton, hides its workers, or has them on a remote loopback."""
    try:
        listed = msgspec.convert(await client.get_json("/workers"), list[_ListedWorker])
        workers = [Address.parse(each.address) for each in listed if each.role == role]
    except ValueError:
        return []
    remote = not is_this_machine(urlsplit(client.url).hostname or "")
    return [] if remote and any(is_this_machine(worker.host) for worker in workers) else workers


class WorkerCounters:
    """Its methods block, so call them outside a measured time."""

    def __init__(self, addresses: list[Address], secret: Secret | None = None) -> None:
        self.addresses = addresses
        self._headers = http_headers(secret)

    def get(self, worker: Address, route: str) -> httpx.Response:
        try:
            # Plain HTTP, so loading certificates for each call would only waste time.
            response = httpx.get(
                f"http://{worker}{route}", headers=self._headers, trust_env=False, verify=False
            )
        except httpx.TransportError as error:
            raise ValueError(f"cannot reach {worker} ({error}): check --decode") from None
        if response.status_code in (401, 403):
            raise ValueError(
                f"{worker} needs the cluster's secret: check --secret-file, "
                "or export one BATON_SECRET for the cluster and this command"
            )
        if not response.is_success:
            raise _no_decode_worker(worker)
        return response

    def stats(self, *names: str) -> dict[str, float]:
        """These figures of `/stats`, summed over the workers."""
        totals = dict.fromkeys(names, 0.0)
        for worker in self.addresses:
            response = self.get(worker, "/stats")
            try:
                stats: Any = response.json()
                totals = {name: total + stats[name] for name, total in totals.items()}
            except (ValueError, LookupError, TypeError):
                raise _no_decode_worker(worker) from None
        return totals

    def kv_bytes_received(self) -> float:
        """From `/metrics`, which needs no secret."""
        total = 0.0
        for worker in self.addresses:
            families = text_string_to_metric_families(self.get(worker, "/metrics").text)
            try:
                values = {s.name: s.value for family in families for s in family.samples}
            except ValueError:
                raise _no_decode_worker(worker) from None
            # Prefill workers report the bytes too, always as 0.
            if "baton_worker_handoffs_total" not in values:
                raise _no_decode_worker(worker)
            total += values["baton_worker_kv_bytes_received_total"]
        return total


def _no_decode_worker(worker: Address) -> ValueError:
    return ValueError(f"{worker} is not a running decode worker: check --decode")
