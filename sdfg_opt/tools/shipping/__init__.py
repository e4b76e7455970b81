"""Saved modules: compiled passes and weights in one file, which needs no compiler to run or to train."""

import os
from pathlib import Path

from torch import OutOfMemoryError, nn

from sdfg_opt.decorator import _dispatcher as dispatcher_of
from sdfg_opt.errors import SdfgOptError, UnsupportedError
from sdfg_opt.tools.shipping import container, packing
from sdfg_opt.tools.shipping.loaded import LoadedModule

__all__ = ["load", "save"]


def save(module: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write a module's weights, and the compiled passes for each kind of call that it has had.

    So call it first: in training and in eval mode, and with each form of arguments that the file is to serve. A
    module that `load` returned can be saved again, with its weights as they are now.
    """
    if not isinstance(module, LoadedModule) and not (isinstance(module, nn.Module) and hasattr(module, "reset_sdfg")):
        raise TypeError(
            f"save takes a module that is optimized as a whole, not a {type(module).__name__}. "
            "Pass it to optimized_module, and call it once."
        )
    destination = Path(path)
    try:
        if isinstance(module, LoadedModule):
            files = module._sdfg_opt_program.files_for(module)
        elif variants := dispatcher_of(module).variants():
            files = packing.pack(module, variants)
        elif refusal := dispatcher_of(module).refusal:
            raise UnsupportedError(f"it runs in eager PyTorch, and a file holds no Python. {refusal}")
        else:
            raise UnsupportedError("nothing has been compiled yet. Call it first, as it is to be called after loading.")
    except UnsupportedError as error:
        raise UnsupportedError(f"{type(module).__name__} cannot be saved: {error}") from None
    container.write(destination, files)


def load(path: str | os.PathLike[str]) -> nn.Module:
    """Load a saved module, which runs and trains without a compiler and without its original class.

    The file holds native code, which runs with this process's rights. Load only what you would run as a program.
    """
    files = container.read(Path(path))
    try:
        return LoadedModule(files)
    except (SdfgOptError, MemoryError, OutOfMemoryError):
        raise
    except Exception as error:
        raise container.damaged(path, f"its contents are ill-formed ({type(error).__name__}: {error})") from error
