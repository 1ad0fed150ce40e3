"""Encrypted items: text that a client carries for us, and can neither read, alter nor pass to another tenant."""

import base64
import hashlib
import os
from collections.abc import Sequence

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

VERSION = "rs1"
NONCE_BYTES = 12


class Cipher:
    """A token is VERSION.KEY_ID.BASE64URL(nonce + AES-256-GCM). The first secret seals, and all of them open."""

    def __init__(self, secrets: Sequence[str]) -> None:
        keys = [HKDF(SHA256(), 32, None, b"raysponse items").derive(secret.encode()) for secret in secrets]
        self._ciphers = {f"{VERSION}.{hashlib.sha256(key).hexdigest()[:8]}": AESGCM(key) for key in keys}

    def seal(self, text: str, purpose: str, tenant: str) -> str:
        (head, cipher), nonce = next(iter(self._ciphers.items())), os.urandom(NONCE_BYTES)
        sealed = cipher.encrypt(nonce, text.encode(), f"{purpose}:{tenant}".encode())
        return f"{head}.{base64.urlsafe_b64encode(nonce + sealed).decode()}"

    def open(self, token: str, purpose: str, tenant: str) -> str | None:
        """None for what we didn't seal for this tenant."""
        head, _, body = token.rpartition(".")
        try:
            data = base64.urlsafe_b64decode(body)
            plain = self._ciphers[head].decrypt(data[:NONCE_BYTES], data[NONCE_BYTES:], f"{purpose}:{tenant}".encode())
        except (KeyError, ValueError, InvalidTag):
            return None
        return plain.decode()
