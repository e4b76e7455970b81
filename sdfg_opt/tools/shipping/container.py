"""The file of a saved module: a line with its format, the SHA-256 of the rest, and an uncompressed ZIP archive."""

import hashlib
import os
import re
import uuid
import zipfile
from pathlib import Path

from sdfg_opt.errors import FormatError
from sdfg_opt.runtime.targets import Files

VERSION = 2
"""The format's version. A change to the manifest, to launch plans or to how kernels are called needs a new one."""
_HEADER = f"sdfg-opt module {VERSION}\n".encode()
_DIGEST_BYTES = 32


def write(path: Path, files: Files) -> None:
    """Write the file atomically: whatever is at `path` stays there until the new file is whole."""
    path = path.resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        with draft.open("x+b") as file:
            file.write(_HEADER + bytes(_DIGEST_BYTES))
            with zipfile.ZipFile(file, "w") as archive:
                for name, content in files.items():
                    archive.writestr(zipfile.ZipInfo(name), content)
            file.seek(len(_HEADER) + _DIGEST_BYTES)
            digest = hashlib.file_digest(file, "sha256").digest()
            file.seek(len(_HEADER))
            file.write(digest)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def damaged(path: object, cause: str) -> FormatError:
    return FormatError(f"{path} is damaged: {cause}. Copy it again, or save the module again.")


def read(path: Path) -> Files:
    """Check the file's header and checksum, and return its entries. Their names are only ever keys, never paths."""
    with path.open("rb") as file:
        found = re.fullmatch(rb"sdfg-opt module (\d+)\n", file.readline(64))
        if not found:
            raise FormatError(f"{path} is not a saved module. `load` reads only what `sdfg_opt.save` has written.")
        if not 1 <= int(found[1]) <= VERSION:
            raise FormatError(
                f"{path} has format {int(found[1])}, but this sdfg-opt reads up to {VERSION}. Upgrade sdfg-opt."
            )
        if file.read(_DIGEST_BYTES) != hashlib.file_digest(file, "sha256").digest():
            raise damaged(path, "its checksum does not match")
        try:
            with zipfile.ZipFile(file) as archive:
                if any(entry.compress_type != zipfile.ZIP_STORED or entry.flag_bits & 1 for entry in archive.filelist):
                    raise damaged(path, "an entry is compressed or encrypted")
                return {name: archive.read(name) for name in archive.namelist()}
        except (zipfile.BadZipFile, EOFError, NotImplementedError) as error:
            raise damaged(path, str(error)) from error
