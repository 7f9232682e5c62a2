"""Finds an answer on disk, or else works it out and stores it.

A key has no sizes. It may have several answers, each with guards that say for which
sizes it holds.
"""

import contextlib
import hashlib
from collections.abc import Callable
from typing import TypeVar

from . import files, versions
from .records import Unstorable, from_text, to_text

Answer = TypeVar("Answer")
ANSWER_LIMIT = 32  # for one key


def digest_of(value: object) -> str | None:
    """None if it cannot be stored."""
    try:
        return hashlib.sha256(to_text(value).encode()).hexdigest()[:40]
    except Unstorable:
        return None


def load_or_compute(
    make_key: Callable[[], object], holds: Callable[[Answer], bool], compute: Callable[[], Answer]
) -> Answer:
    """`make_key` gives the key, or None to bypass the cache. `holds` checks an answer's guards."""
    key = make_key() if files.byte_limit() else None
    digest = None if key is None else digest_of((versions.for_any_answer(), key))
    if digest is None:
        return compute()
    for line in files.read_lines(digest):
        # Whatever is wrong with a stored answer, the right one can be worked out.
        with contextlib.suppress(Exception):
            stored: Answer = from_text(line)
            if holds(stored):
                return stored
    answer = compute()
    with contextlib.suppress(Unstorable):
        # It is read again, since another process may have added to it meanwhile.
        lines = dict.fromkeys([to_text(answer), *files.read_lines(digest)])
        files.write_lines(digest, list(lines)[:ANSWER_LIMIT])
    return answer
