"""The folder of finished builds. An entry that is missing, damaged or of another format is simply built again."""

import contextlib
import functools
import hashlib
import io
import os
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

import filelock
import platformdirs

Files = dict[str, bytes]

_HEADER = b"sdfg-opt cache 1\n"
"""An entry is this line, the SHA-256 of the rest, and a ZIP archive."""


def folder() -> Path:
    return Path(os.environ.get("SDFG_OPT_CACHE") or platformdirs.user_cache_dir("sdfg-opt")).expanduser()


@functools.cache
def _own_code() -> str:
    """Any change to the compiler makes new keys, whether or not its version number changed."""
    digest = hashlib.sha256()
    for directory, folders, names in os.walk(Path(__file__).parent, followlinks=True):
        folders.sort()
        for name in sorted(name for name in names if name.endswith((".py", ".h", ".cuh"))):
            digest.update(Path(directory, name).read_bytes())
    return digest.hexdigest()


def key(*ingredients: object) -> str:
    return hashlib.sha256(repr((_own_code(), *ingredients)).encode()).hexdigest()[:40]


def _read(path: Path) -> Files | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    archive = content[len(_HEADER) + 32 :]
    if not content.startswith(_HEADER + hashlib.sha256(archive).digest()):
        return None
    with zipfile.ZipFile(io.BytesIO(archive)) as entries:
        return {name: entries.read(name) for name in entries.namelist()}


def _write(path: Path, files: Files) -> None:
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as entries:
        for name, content in files.items():
            entries.writestr(name, content)
    with tempfile.TemporaryDirectory(dir=path.parent) as draft:
        Path(draft, "entry").write_bytes(_HEADER + hashlib.sha256(archive.getvalue()).digest() + archive.getvalue())
        os.replace(Path(draft, "entry"), path)


def cached(name: str, build: Callable[[], Files]) -> Files:
    """Processes that want the same entry take turns. A folder that cannot be written only costs the time to build."""
    path = folder() / f"{name}.build"
    if (files := _read(path)) is not None:
        return files
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path.with_suffix(".lock")))
        if (files := _read(path)) is None:
            files = build()
            with contextlib.suppress(OSError):
                _write(path, files)
        return files
