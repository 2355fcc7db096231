"""Text that is short and holds no secret."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterable, Sequence

_SECRET_NAME = re.compile(r"^_FSEC_|SECRET|TOKEN(?!I)|PASSW|CREDENTIAL|(API|ACCESS|PRIVATE|AUTH)_?KEY", re.IGNORECASE)
_SHORTEST_SECRET = 6
_WIDEST_LINE = 400
HIDDEN = "[secret]"


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not name.upper().endswith(("_FILE", "_PATH", "_DIR"))


def redact(text: str, requested: Iterable[str] = ()) -> str:
    """Hides the task's secrets, variables that are named like one, and passwords in URLs."""
    # Protobuf refuses lone surrogates, which undecodable file names bring.
    text = text.encode(errors="backslashreplace").decode()
    secrets = {*requested, *(value.strip() for name, value in os.environ.items() if is_secret_name(name))}
    # A secret of several lines may be indented, or shown as a repr.
    parts = {part.strip() for secret in secrets for part in secret.splitlines()}
    for part in sorted(parts, key=len, reverse=True):
        if len(part) >= _SHORTEST_SECRET:
            text = text.replace(part, HIDDEN)
    return re.sub(r"(://[^/\s:@]{1,200}:)[^/\s@]{1,200}@", rf"\1{HIDDEN}@", text)


def clip(lines: Sequence[str], most: int, head: int | None = None) -> list[str]:
    """At most `most` lines of bounded width: the first `head`, and the last."""
    head = most // 2 if head is None else head
    if len(lines) > most:
        tail = most - head - 1
        lines = [*lines[:head], f"  ... {len(lines) - head - tail} more lines ...", *lines[len(lines) - tail :]]
    return [line if len(line) <= _WIDEST_LINE else f"{line[:_WIDEST_LINE]} ..." for line in lines]


def listing(items: Sequence[str], most: int = 6) -> str:
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def ranks(numbers: Iterable[int]) -> str:
    """For example "rank 3", or "ranks 0-2, 7"."""
    ordered, spans = sorted(set(numbers)), []
    for _, run in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in run)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {listing(spans, 12)}"


def natural(name: str) -> list[str]:
    """A sort key that puts worker-2 before worker-10."""
    return [part.zfill(9) for part in re.split(r"(\d+)", name)]


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{round(count, 1):g} {unit}"
        count /= 1024
    return f"{round(count, 1):g} TiB"
