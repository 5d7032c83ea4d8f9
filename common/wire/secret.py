"""The cluster secret, and the keys derived from it."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path

import zmq
from zmq.utils import z85

SECRET_VARIABLE = "BATON_SECRET"
MIN_LENGTH = 16


@dataclass(frozen=True)
class Secret:
    text: str = field(repr=False)

    @classmethod
    def load(cls, file: Path | None) -> "Secret | None":
        """The secret in `file`, else the one in the environment, else None."""
        text = file.read_text("utf-8-sig") if file else os.environ.get(SECRET_VARIABLE)
        if text is None:
            return None
        if len(text.strip()) < MIN_LENGTH:
            raise ValueError(
                f"the cluster secret in {file or SECRET_VARIABLE} has fewer than {MIN_LENGTH} "
                "characters: make one with `openssl rand -hex 32`"
            )
        return cls(text.strip())

    @property
    def http_token(self) -> str:
        """The bearer token for workers' HTTP routes. It travels in the clear; the secret never."""
        return self.derive("http").hex()

    def curve_keys(self, side: str) -> tuple[bytes, bytes]:
        """The public and the secret CURVE key of every `server` or every `client`."""
        secret_key = z85.encode(self.derive(side))
        return zmq.curve_public(secret_key), secret_key

    def derive(self, purpose: str) -> bytes:
        return hashlib.sha256(f"baton-{purpose}:{self.text}".encode()).digest()


def proof_key(secret: Secret | None) -> bytes:
    """The key for `Proof`. Without a secret it is empty, so anybody can connect."""
    return secret.derive("proof") if secret else b""


def http_headers(secret: Secret | None) -> dict[str, str]:
    """What a worker's guarded routes ask for."""
    return {"Authorization": f"Bearer {secret.http_token}"} if secret else {}
