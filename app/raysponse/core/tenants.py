"""Tenants. Each has an id, which the store holds, and a name, which operators read and write."""

import hashlib
import re

from raysponse.core.errors import ApiError

KEYLESS_TENANT = "default"  # Its id is empty.
NAME = r"[\w.-]+"
UNNAMED = r"key:[0-9a-f]{32}"  # The tenant of a key that was given without a name. Its id is its name.


class RateLimited(ApiError):
    """A tenant has used up a limit, and may try again after `wait_s`."""

    def __init__(self, message: str, wait_s: float) -> None:
        super().__init__(message, code="rate_limit_exceeded", status=429)
        self.wait_s = wait_s


def tenant_id(name: str) -> str:
    if re.fullmatch(UNNAMED, name):
        return name
    if not re.fullmatch(NAME, name):
        raise ValueError(f"{name!r} can't be a tenant's name, which has only letters, digits, '_', '.' and '-'.")
    return "" if name == KEYLESS_TENANT else f"name:{name}"


def unnamed_tenant_id(key: str) -> str:
    """It goes into the store, and the key may be easy to guess, so its digest is a slow one."""
    slow_digest = hashlib.scrypt(key.encode(), salt=b"tenant", n=2**14, r=8, p=1)
    return f"key:{slow_digest.hex()[:32]}"


def tenant_name(id: str) -> str:
    return id.removeprefix("name:") or KEYLESS_TENANT


def digest_of(key: str) -> str:
    """All that a server keeps of an API key."""
    return hashlib.sha256(key.encode()).hexdigest()
