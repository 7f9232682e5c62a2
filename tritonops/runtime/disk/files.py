"""The cache's files: one for each key, with a line for each answer. Any process may use them.

A file is replaced whole, and gzip's checksum shows damage. One that cannot be read counts as empty,
and one that cannot be written is done without.
"""

import contextlib
import gzip
import os
import uuid
import zlib
from collections.abc import Sequence
from pathlib import Path

from ..native.extension import cache_folder

DEFAULT_MEGABYTES = 256
_BLOCK_BYTES = 4096  # that even the smallest file takes


def byte_limit() -> int:
    """0 turns the cache off."""
    given = os.environ.get("TRITONOPS_CACHE_MB") or str(DEFAULT_MEGABYTES)
    if not (given.isascii() and given.isdigit()):
        raise ValueError(f"TRITONOPS_CACHE_MB must be a whole number of megabytes, got {given!r}")
    return int(given) * 2**20


def folder() -> Path:
    return cache_folder() / "tritonops-plans"


def read_lines(digest: str) -> list[str]:
    path = folder() / f"{digest}.gz"
    try:
        own_digest, *lines = gzip.decompress(path.read_bytes()).decode().split("\n")
    except (OSError, EOFError, zlib.error, UnicodeDecodeError):
        return []
    with contextlib.suppress(OSError):
        os.utime(path)  # so it is among the last to be evicted
    return lines if own_digest == digest else []


def write_lines(digest: str, lines: Sequence[str]) -> None:
    content = gzip.compress("\n".join([digest, *lines]).encode(), compresslevel=3)
    unfinished = folder() / f"{uuid.uuid4().hex}.unfinished"
    try:
        unfinished.parent.mkdir(parents=True, exist_ok=True)
        unfinished.write_bytes(content)
        unfinished.replace(unfinished.with_name(f"{digest}.gz"))
        _evictor.note_write(len(content))
    except OSError:
        with contextlib.suppress(OSError):
            unfinished.unlink()


class _Evictor:
    """Listing the folder is slow, so it is done at the first write, and then only now and then."""

    def __init__(self) -> None:
        self.bytes_until_check = 0

    def note_write(self, size: int) -> None:
        self.bytes_until_check -= _in_blocks(size)
        if self.bytes_until_check < 0:
            self.bytes_until_check = byte_limit() // 16
            _evict_down_to(byte_limit() - self.bytes_until_check)


_evictor = _Evictor()


def _evict_down_to(limit: int) -> None:
    """Those that were used longest ago go first. Another process may be deleting them too."""
    statuses = dict[Path, os.stat_result]()
    for path in folder().iterdir():
        with contextlib.suppress(FileNotFoundError):
            statuses[path] = path.stat()
    total = 0
    for path in sorted(statuses, key=lambda path: statuses[path].st_mtime_ns, reverse=True):
        total += _in_blocks(statuses[path].st_size)
        if total > limit:
            with contextlib.suppress(OSError):
                path.unlink()


def _in_blocks(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES
