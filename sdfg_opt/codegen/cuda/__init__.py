"""Kernels for CUDA: a block for each tile, or without reductions a thread for each vector."""

from sdfg_opt.codegen.cuda.generation import generate
from sdfg_opt.codegen.cuda.regions import generate_region
from sdfg_opt.codegen.cuda.sources import entries, source_file
from sdfg_opt.codegen.cuda.tiling import tile, tuned
from sdfg_opt.codegen.cuda.warps import generate_scope

__all__ = ["entries", "generate", "generate_region", "generate_scope", "source_file", "tile", "tuned"]
