"""The command `sdfg-opt`."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from sdfg_opt import cache
from sdfg_opt.cli import environment, models
from sdfg_opt.errors import SdfgOptError


def _dimension(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a name and a size, as in batch=8, not {text!r}")
    return name, int(size)


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 on, not {text!r}")
    return int(text)


def _cache(options: argparse.Namespace) -> None:
    if options.action == "clear":
        removed = cache.clear()
        print(f"Removed {environment.builds(removed)} from {removed.folder}")
    else:
        print(environment.cache_usage())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("sdfg-opt", description="An optimizing compiler for PyTorch modules.")
    parser.add_argument("--version", action="version", version=f"sdfg-opt {environment.version_of('sdfg-opt')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    model = argparse.ArgumentParser(add_help=False)
    model.add_argument("model", type=Path, help="an ONNX file")
    given = model.add_mutually_exclusive_group()
    about = "the size of a symbolic dimension, by default 2; may be repeated"
    given.add_argument("--dim", type=_dimension, action="append", default=[], metavar="NAME=SIZE", help=about)
    given.add_argument("--inputs", type=Path, metavar="FILE.npz", help="real inputs by name, in place of made-up ones")
    model.add_argument("--train", action="store_true", help="include the backward pass")
    model.add_argument("--freeze", action="store_true", help="keep prepared weights between calls")
    model.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="where to run (default: cpu)")
    model.add_argument("--threads", type=_positive, metavar="N", help="CPU threads (default: PyTorch's)")

    info = commands.add_parser("info", help="show the toolchain, the processor, the GPU and what is missing")
    info.set_defaults(run=lambda _: print(environment.describe()))

    explain = commands.add_parser("explain", parents=[model], help="list and time the kernels of an ONNX model")
    explain.add_argument("--html", type=Path, metavar="FILE", help="also write the report as a page")
    explain.add_argument("--all", action="store_true", help="list every kernel, not only the slowest")
    explain.set_defaults(run=models.explain)

    bench = commands.add_parser("bench", parents=[model], help="time an ONNX model against PyTorch and ONNX Runtime")
    bench.add_argument(
        "--iterations", type=_positive, default=30, metavar="N", help="timed calls of each (default: 30)"
    )
    bench.set_defaults(run=models.bench)

    builds = commands.add_parser("cache", help="show or clear the cache of builds")
    builds.add_argument("action", choices=("show", "clear"), nargs="?", default="show")
    builds.set_defaults(run=_cache)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 1 after an error. A wrong command line exits with 2."""
    options = _parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"sdfg-opt: warning: {message}", file=sys.stderr)
            options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python would flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (SdfgOptError, OSError, ImportError) as error:
        print(f"sdfg-opt: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
