"""Transformations from SDFG to SDFG. They know neither PyTorch nor ONNX."""

from sdfg_opt.transformations.automatic import auto_optimize
from sdfg_opt.transformations.expansion import expand_pure
from sdfg_opt.transformations.map_fusion import MapFusion
from sdfg_opt.transformations.pairwise.hook import fuse_pairwise
from sdfg_opt.transformations.tasklet_fusion import TaskletFusion
from sdfg_opt.transformations.vectorization import Vectorization

__all__ = ["MapFusion", "TaskletFusion", "Vectorization", "auto_optimize", "expand_pure", "fuse_pairwise"]
