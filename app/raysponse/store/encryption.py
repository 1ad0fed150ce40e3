"""Encrypted items: text that a client carries for us, and can neither read, alter nor pass to another tenant."""

import base64
import hashlib
import os
from collections.abc import Collection, Sequence

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.core.errors import StartupError
from raysponse.store import apps
from raysponse.store.database import App

VERSION = "rs1"
NONCE_BYTES = 12


class Cipher:
    """A token is VERSION.KEY_ID.BASE64URL(nonce + AES-256-GCM). The first secret seals, and all of them open."""

    def __init__(self, secrets: Sequence[str]) -> None:
        keys = [HKDF(SHA256(), 32, None, b"raysponse items").derive(secret.encode()) for secret in secrets]
        self.key_ids = [hashlib.sha256(key).hexdigest()[:8] for key in keys]
        self._ciphers = {f"{VERSION}.{id}": AESGCM(key) for id, key in zip(self.key_ids, keys, strict=True)}

    def seal(self, text: str, purpose: str, tenant: str) -> str:
        head = f"{VERSION}.{self.key_ids[0]}"
        nonce = os.urandom(NONCE_BYTES)
        sealed = self._ciphers[head].encrypt(nonce, text.encode(), f"{purpose}:{tenant}".encode())
        return f"{head}.{base64.urlsafe_b64encode(nonce + sealed).decode()}"

    def open(self, token: str, purpose: str, tenant: str) -> str | None:
        """The text, or None for what we didn't seal for this tenant."""
        head, _, body = token.rpartition(".")
        try:
            data = base64.urlsafe_b64decode(body)
            plain = self._ciphers[head].decrypt(data[:NONCE_BYTES], data[NONCE_BYTES:], f"{purpose}:{tenant}".encode())
        except (KeyError, ValueError, InvalidTag):
            return None
        return plain.decode()


async def check_keys(
    db: AsyncConnection, app: App, cipher: Cipher, lost_key_ids: Collection[str], audience: apps.Audience
) -> None:
    """Stop the start if the store holds items that this app encrypted under a key that it no longer has."""
    needed = await apps.needed_keys(db, app)
    unnamed, perhaps_ours = await apps.unnamed_keys(db, audience)
    if unnamed.isdisjoint(cipher.key_ids):  # An app that has one of format 1's keys has kept its own.
        needed |= perhaps_ours
    missing = sorted(needed - {*cipher.key_ids, *lost_key_ids})
    if missing:
        raise StartupError(
            f"The store holds items under an encryption key that this server lacks ({', '.join(missing)}): restore "
            "encryption.key in the data folder, or add the key to RAYSPONSE_ENCRYPTION_KEY, or give those items up "
            f"with RAYSPONSE_LOST_ENCRYPTION_KEYS={','.join(missing)}."
        )
