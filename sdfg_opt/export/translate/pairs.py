"""A complex tensor as two real ones. Only where it must lie in memory are they interleaved, as PyTorch has them."""

import dataclasses
from collections.abc import Callable
from typing import Any

from sdfg_opt.export.translate.emitter import Emitter, Ref
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.sizes import Size


@dataclasses.dataclass(frozen=True, eq=False)
class Pair:
    real: Ref
    imag: Ref

    @classmethod
    def of(cls, g: Emitter, value: Any, dtype: str = "") -> "Pair":
        """A tensor or a number, real or complex, with parts of `dtype`."""
        if isinstance(value, Pair | complex):
            return cls(g.convert(value.real, dtype), g.convert(value.imag, dtype))
        real = g.convert(value, dtype)
        return cls(real, g.convert(0, real.dtype).expand(real.shape))

    @classmethod
    def split(cls, interleaved: Ref) -> "Pair":
        """The pair of a tensor whose last dimension holds the two parts."""
        return cls(*(interleaved.narrow(-1, part, 1).reshape(interleaved.shape[:-1]) for part in (0, 1)))

    def interleaved(self) -> Ref:
        return self.real.g.concatenate([part.reshape([*self.shape, 1]) for part in (self.real, self.imag)], -1)

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.real.shape

    def map(self, function: Callable[[Ref], Ref]) -> "Pair":
        return Pair(function(self.real), function(self.imag))


def declare(g: Emitter, kind: TensorType, name: str = "") -> Ref:
    """A value for a tensor of this type, in its layout. A complex one is interleaved."""
    kind = kind.as_real()
    ref = g.declare(kind.dtype, kind.shape, name)
    g.types[ref.name].strides = kind.strides
    return ref
