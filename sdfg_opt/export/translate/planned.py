"""Operators for which PyTorch's routine is better than a generated kernel. They are planned calls, with no warning."""

from collections.abc import Mapping, Sequence
from typing import Any

from sdfg_opt.export.translate.emitter import Emitter, Ref
from sdfg_opt.export.translate.opaque import call_torch
from sdfg_opt.export.translate.pairs import Pair
from sdfg_opt.ir import dtypes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.tracing.operand_checks import checks_contents
from sdfg_opt.tracing.trace import Call

_SELECTIONS = "sort topk kthvalue median nanmedian mode"
"""Along a dimension, each returns some elements and their positions."""
_SEARCHES = (
    "searchsorted bucketize isin nonzero_static histc histogram _histogramdd_bin_edges _histogramdd_from_bin_cts "
    "_histogramdd_from_bin_tensors repeat_interleave"
)
_LAYERS = (
    "grid_sampler_2d grid_sampler_3d cudnn_grid_sampler _cdist_forward _pdist_forward _embedding_bag "
    "_embedding_bag_forward_only _ctc_loss _grouped_mm"
)
_LINEAR_ALGEBRA = (
    "_linalg_det _linalg_slogdet _linalg_solve_ex _linalg_svd _linalg_eigh linalg_eig _linalg_eigvals "
    "linalg_cholesky_ex linalg_inv_ex linalg_pinv linalg_qr linalg_lu linalg_lu_factor_ex linalg_lu_solve lu_unpack "
    "linalg_ldl_factor_ex linalg_ldl_solve linalg_solve_triangular linalg_householder_product linalg_matrix_exp "
    "cholesky_solve cholesky_inverse triangular_solve geqrf ormqr linalg_lstsq linalg_polar linalg_matrix_sqrth"
)
_TRANSFORMS = "_fft_r2c _fft_c2r _fft_c2c"
_DRAWS = (
    "bernoulli rand rand_like randn randn_like randint randint_like randperm random uniform normal normal_functional "
    "exponential geometric cauchy log_normal poisson binomial multinomial _standard_gamma _sample_dirichlet "
    "_dirichlet_grad rrelu_with_noise"
)
"""They use PyTorch's generator, so their numbers are eager's."""
_CHECKS = "_linalg_check_errors _assert_async"

PLANNED = frozenset(
    f"aten.{name}"
    for name in " ".join((_SELECTIONS, _SEARCHES, _LAYERS, _LINEAR_ALGEBRA, _TRANSFORMS, _DRAWS, _CHECKS)).split()
)

checks_contents(_CHECKS)(lambda ranges, **_: True)


def serves(call: Call) -> bool:
    """Whether the call is planned. A sparse gradient would become a dense one, which needs a warning."""
    return call.target.rpartition(".")[0] in PLANNED and not call.arguments.get("sparse")


def emit(
    g: Emitter, call: Call, arguments: Mapping[str, Any], results: Sequence[TensorType | None]
) -> list[Ref | None]:
    """Emits the call. Its gradient comes from what it has saved, so that no factorization runs twice."""
    operands = [value for value in arguments.values() if isinstance(value, Ref | Pair)]
    has_gradient = not g.with_gradient.isdisjoint(operands) and any(
        r and r.dtype in dtypes.DIFFERENTIABLE for r in results
    )
    is_selection = call.target.split(".")[1] in _SELECTIONS.split() and "dim" in arguments
    if has_gradient and is_selection and operands[0].shape:
        return _gathered(g, call, arguments)
    is_pinned = call.random or has_gradient or not call.results
    return call_torch(g, call.target, arguments, results, call.mutates, random=is_pinned)


def _gathered(g: Emitter, call: Call, arguments: Mapping[str, Any]) -> list[Ref | None]:
    """Calls PyTorch only for the positions. The elements are gathered, so they and their gradient fuse."""
    x, wanted = g.stored(arguments["self"]), call.results[1]
    assert wanted is not None
    _, positions = call_torch(g, call.target, {**arguments, "self": g.op("StopGradient", x)}, [None, wanted.type])
    assert positions is not None
    axis = arguments["dim"] % x.ndim
    index = positions if positions.ndim == x.ndim else positions.reshape([*x.shape[:axis], 1, *x.shape[axis + 1 :]])
    return [g.op("GatherElements", x, index, shape=index.shape, axis=axis).reshape(positions.shape), positions]
