"""Text that is short and holds no secret."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterable, Sequence

_SECRET_NAME = re.compile(
    r"^_FSEC_|SECRET|PASSW|PASSPHRASE|_(PASS|PWD)$|CREDENTIAL|(API|ACCESS|ACCOUNT|PRIVATE|AUTH)_?KEY|CONNECTION_?STR",
    re.IGNORECASE,
)
_TOKEN_NAME = re.compile(r"TOKEN(?!I)", re.IGNORECASE)
# As often a column's name or a mode, so these count only with a value that looks drawn at random.
_LIKELY_NAME = re.compile(
    r"(^|_)(KEY|AUTH|AUTHORIZATION|PAT|SAS|DSN|JWT|BEARER|COOKIE|WEBHOOK|SIGNATURE)(_|$)", re.IGNORECASE
)
_RANDOM = re.compile(r"(?=[A-Za-z0-9+/]*\d)(?=[A-Za-z0-9+/]*[A-Za-z])[A-Za-z0-9+/]{16}")
_HOST_AND_PORT = r"(?:localhost|[^/\s:]*\.[^/\s:]*):\d{1,5}[/?#]"
# A password may have any character unescaped, as a cloud's key has "/". One with a space must not look like a port.
_PASSWORD = re.compile(
    rf"((?:(?<!http)(?<!https)://|://(?!{_HOST_AND_PORT}))[^/\s:\[]{{0,200}}:)"
    rf"((?:(?!://)\S){{1,200}}|(?!\d)(?:(?!://)[^@\n]){{1,200}})(?=@)"
)
_IN_TEXT = [
    _PASSWORD,
    re.compile(r"(https?://)[^/\s:@]{16,200}(?=@)"),
    re.compile(
        r"(?i)([?&;][\w.-]{0,40}(?:signature|token|credential|secret|password|(?:api|access|account)[-_]?key(?:id)?)=)[^&;\s'\"]+"
    ),
    re.compile(r"(?i)([?&](?:sig|key)=)[^&;\s'\"]{16,}"),
    re.compile(r"(\b(?:Bearer|Basic) )(?=[\w.~+/=-]{0,200}[\d=])[\w.~+/=-]{16,}"),
]
_SHORTEST_SECRET = 6
_WIDEST_LINE = 400
HIDDEN = "[secret]"


def is_secret(name: str, value: str) -> bool:
    if name.upper().endswith(("_FILE", "_PATH", "_DIR", "_SOCK")):
        return False
    # A count, such as MAX_TOKENS.
    is_number = re.fullmatch(r"[\d_,.]{1,15}([eE]\+?\d+)?", value.strip())
    is_token = _TOKEN_NAME.search(name) and not is_number
    return bool(_SECRET_NAME.search(name) or is_token or (_LIKELY_NAME.search(name) and _RANDOM.search(value)))


def redact(text: str, requested: Iterable[str] = ()) -> str:
    """Hides the task's secrets, variables that are named like one, and the secrets in URLs and headers."""
    # Protobuf refuses lone surrogates, which undecodable file names bring.
    text = text.encode(errors="backslashreplace").decode()
    secrets = {*requested, *(value.strip() for name, value in os.environ.items() if is_secret(name, value))}
    # A secret of several lines may be indented, or shown as a repr.
    parts = {part.strip() for secret in secrets for part in secret.splitlines()}
    for _, password in _PASSWORD.findall(text):
        # A library that has cut the URL at such a character quotes a piece of it, as a port or a bucket.
        parts.update(re.split(r"[/?#@:\s]", password))
    for part in sorted(parts, key=len, reverse=True):
        if len(part) >= _SHORTEST_SECRET:
            text = text.replace(part, HIDDEN)
    for pattern in _IN_TEXT:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return text


def one_line(error: BaseException) -> str:
    return redact(f"{type(error).__name__}: {' '.join(str(error).split())}")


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
    ordered = sorted(set(numbers))
    spans = []
    for _, run in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in run)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {listing(spans, 12)}"


def natural(name: str) -> list[str]:
    """A sort key that puts worker-2 before worker-10."""
    return [part.zfill(9) for part in re.split(r"(\d+)", name)]


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{round(count, 1):g} {unit}"
        count /= 1024
    return f"{round(count, 1):g} TiB"
