"""The library node for PyTorch's fused attention on a GPU. `runtime.libraries.attention` runs it."""

from collections.abc import Collection, Mapping

from sdfg_opt.ir.labels import gradient_label, labelled, origins_of
from sdfg_opt.ir.operations import Arrays, Call, Operation
from sdfg_opt.onnx_impls.torch_operator import TOKEN, TorchOperator

TARGET = "aten.scaled_dot_product_attention.default"


class FusedAttention(TorchOperator):
    """Its first gradient reads the tape and the result. The kernels have no second one, so those run unfused."""

    @property
    def reads_any_strides(self) -> bool:
        return True

    def gradient_reaches(self, output: int) -> Collection[int] | None:
        if "reversals" not in self.attributes:
            return None
        reversals = self.attributes["reversals"]
        count, cotangents, _ = reversals[-1]
        # Only a tape needs the result, and it is a function of the operands.
        operands = 3 + bool(self.attributes["arguments"]["attn_mask"])
        return [*range(operands), *range(reversals[0][0], count + len(cotangents))]

    def reverse(
        self, call: Call, cotangents: Mapping[int, str], needs_gradient: Mapping[int, str], arrays: Arrays
    ) -> list[Operation]:
        attributes = self.attributes
        if "tape" not in attributes:
            return super().reverse(call, cotangents, needs_gradient, arrays)
        if "reversals" in attributes:
            del attributes["tape"]
            return self.of(self.name, **attributes).reverse(call, cotangents, needs_gradient, arrays)
        del attributes["draw"]
        result, token = call.outputs
        inputs = (*call.inputs, token, result)
        attributes["reversals"] = [[len(inputs), [0], list(needs_gradient)]]
        operator = self.of(labelled(self.name, origins_of(gradient_label(self.name))), **attributes)
        omitted = [arrays.declare("token", TOKEN)] if self.may_omit_gradients else []
        return [Call(operator, (*inputs, cotangents[0]), (*needs_gradient.values(), *omitted))]
