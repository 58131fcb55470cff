"""Telling whether a result's file is the one that its task wrote."""

import os


def file_stamp(path: str | os.PathLike[str]) -> str | None:
    """None if there is no such file here. A worker that lost its claim may have written over it, or another host."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return f"{status.st_size}:{status.st_mtime_ns}"
