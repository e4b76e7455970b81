"""What `tune` has found: a JSON file for each kernel and each model, in a folder for each kind of hardware."""

import hashlib
import json
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch

from sdfg_opt import cache
from sdfg_opt.errors import FormatError
from sdfg_opt.runtime.targets import Target
from sdfg_opt.settings import Choices

_FORMAT, _VERSION = "sdfg-opt tuning", 1

Record = dict[str, Any]
"""Its `choices` are by subject and then by name. The tuner keeps its own notes beside them."""


def folder() -> Path:
    return cache.folder() / "tuning"


def digest(*ingredients: object) -> str:
    """A name for a record. Unlike a key of the cache, it outlives a new version of this package."""
    return hashlib.sha256(repr(ingredients).encode()).hexdigest()[:24]


def _hardware(target: Target) -> str:
    if target.device.type == "cuda" and torch.cuda.is_available():
        return f"{torch.cuda.get_device_name(target.device)}, {target.identity()}"
    return f"{os.cpu_count()} cores, {target.identity()}"


class Records:
    def __init__(self, target: Target) -> None:
        self._hardware = _hardware(target)
        self.folder = folder() / digest(self._hardware)

    def read(self, name: str) -> Record | None:
        """The record, or None if it is missing or damaged, so that it is measured again."""
        path = self.folder / f"{name}.json"
        try:
            record = json.loads(path.read_bytes())
        except (OSError, ValueError):
            return None
        match record:
            case {"format": kind, "version": int(version)} if kind == _FORMAT and version > _VERSION:
                raise FormatError(
                    f"The tuning record {path} has format {version}, but this sdfg-opt reads up to {_VERSION}. "
                    "Upgrade sdfg-opt, or tune with force_retune=True to replace it."
                )
            case {"format": kind, "version": 1, "choices": dict(choices)} if kind == _FORMAT:
                return record if all(isinstance(part, dict) for part in choices.values()) else None
        return None

    def choices(self, name: str) -> dict[str, Choices]:
        """A record's choices, or none if it cannot be read, since no record may stop a build."""
        try:
            record = self.read(name)
        except FormatError as error:
            warnings.warn(f"The default schedules are used. {error}", stacklevel=2)
            return {}
        return record["choices"] if record else {}

    def write(self, name: str, record: Record) -> None:
        text = json.dumps({"format": _FORMAT, "version": _VERSION, "hardware": self._hardware, **record}, indent=1)
        try:
            cache.folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.folder) as draft:
                Path(draft, "record").write_text(text, encoding="utf-8")
                os.replace(Path(draft, "record"), self.folder / f"{name}.json")
        except OSError as error:
            warnings.warn(
                f"What was tuned lasts only for this process, since {self.folder} cannot be written "
                f"({error.strerror}). Set SDFG_OPT_CACHE to another folder.",
                stacklevel=1,
            )
