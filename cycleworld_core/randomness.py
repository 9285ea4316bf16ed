"""Every random draw is keyed by what it is for, so no draw depends on which others were made."""

import hashlib


def seed_for(*key: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest())
