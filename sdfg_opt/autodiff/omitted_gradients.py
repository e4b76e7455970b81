"""Keeps a gradient None where users' backward formulas return None for it. An optimizer treats that unlike zeros.

Only the running formula can tell. So the backward graph computes with zeros, and a last step turns a result into None
if every path to it has passed through such a None.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

from sdfg_opt.autodiff.activity import Activity
from sdfg_opt.dace_bridge.graph import OperatorNode
from sdfg_opt.ir.operations import Arrays, Call, Operation, Operator, postorder
from sdfg_opt.onnx_impls.torch_operator import TorchOperator, none_if_omitted


def _if_omitting(operator: Operator) -> TorchOperator | None:
    return operator if isinstance(operator, TorchOperator) and operator.may_omit_gradients else None


def omitting_steps(
    activity: Activity,
    cotangents: Collection[str],
    cuts: Collection[str],
    gradients: Mapping[str, str],
    backward: Sequence[Operation],
    arrays: Arrays,
) -> dict[str, Call]:
    """For each forward array in `gradients` whose gradient may be None, the step that gives its final gradient."""
    formulas = [(op, formula) for op in backward if isinstance(op, Call) and (formula := _if_omitting(op.operator))]
    if not formulas:
        return {}
    links: dict[str, list[str]] = {}
    operands: dict[tuple[Call, int], str] = {}
    for edge, sources in activity.sources.items():
        if edge.data.data in cuts:
            continue
        operator = _if_omitting(edge.src.operator) if isinstance(edge.src, OperatorNode) else None
        if operator is None:
            links.setdefault(edge.data.data, []).extend(source.data.data for source in sources)
            continue
        for call in (call for call, formula in formulas if formula.is_gradient_of(operator)):
            wanted = call.operator.attributes["reversals"][-1][-1]
            positions = {int(source.dst_conn.removeprefix("in")): source.data.data for source in sources}
            operands.update({(call, at): positions[at] for at in wanted if at in positions})

    def upstream(names: Iterable[str]) -> set[str]:
        return set(postorder(list(names), lambda name: links.get(name, ())))

    certain, reached = upstream(cotangents), {source: upstream([name]) for source, name in operands.items()}
    steps = {}
    for name in (name for name in gradients if name not in certain):
        if origins := [source for source, names in reached.items() if name in names]:
            result = arrays.declare(gradients[name], arrays[gradients[name]])
            steps[name] = none_if_omitted(gradients[name], origins, result)
    return steps
