"""Kernels for the CPU: loops over tiles, which OpenMP's threads share, around explicit vectors."""

from sdfg_opt.codegen.cpu.regions import generate_region
from sdfg_opt.codegen.cpu.schedule import generate
from sdfg_opt.codegen.cpu.sources import entries, source_file
from sdfg_opt.codegen.cpu.tiles import generate_scope
from sdfg_opt.codegen.cpu.tiling import tile, tuned

__all__ = ["entries", "generate", "generate_region", "generate_scope", "source_file", "tile", "tuned"]
