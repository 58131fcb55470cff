"""Ids for tasks, messages and calls."""

import hashlib
import os


def new_id() -> str:
    return os.urandom(10).hex()


def derived_id(content: str) -> str:
    """An id that looks like a new one, and is the same for the same content."""
    return hashlib.sha256(content.encode()).hexdigest()[:20]
