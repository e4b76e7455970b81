"""The folder of finished builds. An entry that is missing, damaged or of another format is simply built again."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import io
import os
import re
import stat
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import platformdirs

from sdfg_opt.errors import SdfgOptError

Files = dict[str, bytes]

_HEADER = b"sdfg-opt cache 1\n"
"""An entry is this line, the SHA-256 of its file name and the rest, and a ZIP archive."""
_OURS = re.compile(r"[0-9a-f]{40}(\.\w+)?\.(build|lock|draft)")
"""The folder may hold other files, which are never touched."""
_DEFAULT_LIMIT = 2 << 30
_ABANDONED_AFTER = 24 * 3600
"""The age in seconds from which a lock or a draft is taken to be left over from a process that was killed."""


@dataclasses.dataclass(frozen=True)
class Usage:
    """How many builds the cache holds, their bytes, and its limit."""

    folder: Path
    count: int
    bytes: int
    limit: int


def folder() -> Path:
    return Path(os.environ.get("SDFG_OPT_CACHE") or platformdirs.user_cache_dir("sdfg-opt")).expanduser()


def limit() -> int:
    """The cache's limit in bytes, from `SDFG_OPT_CACHE_LIMIT`."""
    text = os.environ.get("SDFG_OPT_CACHE_LIMIT", "").strip()
    if not text:
        return _DEFAULT_LIMIT
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])I?)?B?", text.upper())):
        raise SdfgOptError(
            f"SDFG_OPT_CACHE_LIMIT is {text!r}, which is no size. Use bytes, or a unit as in 500M or 4G."
        )
    return int(float(found[1]) * 1024 ** " KMGT".index(found[2] or " "))


def _files(*suffixes: str) -> list[tuple[Path, os.stat_result]]:
    """The cache's files with these suffixes, those used longest ago first."""
    found = []
    with contextlib.suppress(OSError):
        for path in folder().iterdir():
            if path.suffix in suffixes and _OURS.fullmatch(path.name):
                with contextlib.suppress(OSError):
                    found.append((path, path.stat()))
    return sorted(found, key=lambda pair: pair[1].st_mtime_ns)


def _remove(path: Path) -> bool:
    try:
        path.unlink()
    except OSError:
        return False
    return True


def usage() -> Usage:
    entries = _files(".build")
    return Usage(folder(), len(entries), sum(status.st_size for _, status in entries), limit())


def clear() -> Usage:
    """Remove all builds, and say how much that was. Processes that are running or building are not disturbed."""
    most = limit()
    removed = [status.st_size for path, status in _files(".build") if _remove(path)]
    for path, _ in _files(".lock", ".draft"):
        _remove(path)
    return Usage(folder(), len(removed), sum(removed), most)


def _shrink_to(size: int) -> None:
    entries = _files(".build")
    total = sum(status.st_size for _, status in entries)
    for path, status in entries:
        if total > size and _remove(path):
            total -= status.st_size
    for path, status in _files(".lock", ".draft"):
        if time.time() - status.st_mtime > _ABANDONED_AFTER:
            _remove(path)


@functools.cache
def _own_code() -> str:
    """A digest of this package's source and its dependencies' versions.

    Any change to the compiler makes new keys, whether or not its version number changed.
    """
    digest = hashlib.sha256()
    home = Path(__file__).parent
    # In a checkout without symbolic links, these two are text files that name the folders beside the package.
    unlinked = [home.parent / name for name in ("onnx_impls", "transformations") if (home / name).is_file()]
    for root in (home, *unlinked):
        for directory, folders, names in os.walk(root, followlinks=True):
            folders.sort()
            for name in sorted(name for name in names if name.endswith((".py", ".h", ".cuh"))):
                digest.update(Path(directory, name).read_bytes())
    for package in ("dace", "sympy", "torch"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            digest.update(f"{package} {importlib.metadata.version(package)}".encode())
    return digest.hexdigest()


def key(*ingredients: object) -> str:
    return hashlib.sha256(repr((_own_code(), *ingredients)).encode()).hexdigest()[:40]


def _prefix(path: Path, archive: bytes) -> bytes:
    return _HEADER + hashlib.sha256(path.name.encode() + archive).digest()


def _read(path: Path) -> Files | None:
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            # An entry is machine code, so it must be one that no other user can have written.
            if status.st_uid not in (os.geteuid(), 0) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                return None
            content = file.read()
    except OSError:
        return None
    archive = content[len(_HEADER) + 32 :]
    if not content.startswith(_prefix(path, archive)):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    with zipfile.ZipFile(io.BytesIO(archive)) as entries:
        return {name: entries.read(name) for name in entries.namelist()}


def _write(path: Path, files: Files, most: int) -> None:
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as entries:
        for name, content in files.items():
            entries.writestr(name, content)
    entry = _prefix(path, archive.getvalue()) + archive.getvalue()
    _shrink_to(most - len(entry) if len(entry) <= most else most)
    if len(entry) > most:
        return
    descriptor, draft = tempfile.mkstemp(".draft", f"{path.stem}.", path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(entry)
        os.replace(draft, path)
    finally:
        _remove(Path(draft))


@contextlib.contextmanager
def _turn(path: Path) -> Iterator[None]:
    """Hold an entry's lock.

    The lock only saves work, since entries are written atomically. The system frees it if its process dies.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path.with_suffix(".lock"), mode=0o600))
            stack.callback(_remove, path.with_suffix(".lock"))
        yield


def cached(name: str, build: Callable[[], Files]) -> Files:
    """The files of an entry, which `build` makes if it is missing.

    Processes that want the same entry take turns. A folder that cannot be written only costs the time to build.
    """
    path = folder() / f"{name}.build"
    if (files := _read(path)) is not None:
        return files
    most = limit()
    with _turn(path):
        if (files := _read(path)) is None:
            files = build()
            with contextlib.suppress(OSError):
                _write(path, files, most)
        return files
