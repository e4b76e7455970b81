"""Chooses among the CUDA schedules of a nest."""

from sdfg_opt.codegen.cuda.columns import ColumnSchedule, SkewedColumnSchedule
from sdfg_opt.codegen.cuda.elementwise import FlatSchedule, TransposingSchedule
from sdfg_opt.codegen.cuda.rows import RowSchedule
from sdfg_opt.codegen.nests import Nest
from sdfg_opt.codegen.schedule import Kernel, Partial, Schedule
from sdfg_opt.codegen.tiling import Tiling, kept_by


def generate(nest: Nest, tiling: Tiling) -> tuple[Kernel, list[Partial]]:
    kind: type[Schedule] = RowSchedule
    if nest.rows is None and not nest.reductions:
        kind = TransposingSchedule if tiling.transposes else FlatSchedule if tiling.batch == 1 else RowSchedule
    elif nest.rows is None and any(tiling.vector_axis in kept_by(store, nest) for store in nest.reductions):
        kind = ColumnSchedule if tiling.skew == 0 else SkewedColumnSchedule
    schedule = kind(nest, tiling)
    return schedule.kernel(), schedule.partials
