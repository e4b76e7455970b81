"""Complex numbers. Each row makes its own from reals, so that all cases of the table apply to it."""

import torch
import torch.nn.functional as F
from torch import fft

from tests.operators.rows import WIDE, Row, among, between, indices, normal, stepped

Z = (normal("bc"), normal("bc"))
ASIDE, SMALL = among(-2, -0.5, 0.25, 1, axes="bc"), between(-1, 1, "bc")
FAR = among(-30, -2, -0.1, 0, 0.5, 30, axes="bc")


def on_complex(name, function, *samples, **options):
    def of_parts(real, imag, *rest):
        return function(torch.complex(real, imag), *rest)

    return Row(name, of_parts, *(samples or Z), dtypes=WIDE, **options)


def written(z):
    z = z.clone()
    z[0] *= 2j
    z.imag[:, 1:] += 1
    return z


def added(z):
    column, square = z[:, 0], z @ z.T
    return column.addmv(z, z[0], beta=0), square.addmm(z, z.mH, beta=2, alpha=1j), z.baddbmm(square[None], z[None])


def made(z):
    return torch.ones_like(z) + torch.full_like(z, 2 - 1j) * z + torch.zeros_like(z, dtype=z.real.dtype)


COMPLEX = [
    on_complex("complex arithmetic", lambda z: (z * z.flip(0) - 2j) / (z + 4) + (1 - z) * z.real - z**2 / 3),
    on_complex("complex functions", lambda z: (z.exp(), (z + 0.5).log(), (z + 4).reciprocal()), scale=5),
    on_complex("complex roots", lambda z: (z.sqrt(), z.rsqrt(), z**0.5), stepped("bc"), ASIDE, scale=5),
    on_complex("roots on the cut", lambda z: (z.sqrt(), z.conj().sqrt()), among(-3, 2, axes="bc"), among(0, axes="bc")),
    on_complex("complex waves", lambda z: (z.sin(), z.cos(), z.sinh(), z.cosh()), scale=5),
    on_complex("complex squashing", lambda z: (z.tanh(), z.sigmoid(), (z * 1j).tan()), FAR, SMALL, scale=5),
    on_complex("near zero", lambda z: ((z / 1e4).expm1() * 1e4, (z / 1e4).log1p() * 1e4, (z + 4).log1p()), scale=5),
    on_complex("other bases", lambda z: (z.exp2(), z.log2(), z.log10(), 2**z), normal("bc"), ASIDE, scale=5),
    on_complex("complex powers", lambda z: (z**5, z**-2, z**0, z**z, z**z.real, z**1.5j), SMALL, ASIDE, scale=20),
    on_complex("powers of zero", lambda z: (z**2.5, z**0.75), *[among(0, 1, axes="bc").constant()] * 2),
    on_complex("complex spread", lambda z: (z.var(), z.std(-1, keepdim=True)), scale=5),
    on_complex("complex updates", lambda z: (z.addcmul(z, z, value=2j), z.addcdiv(z.real, z + 9)), scale=5),
    on_complex("complex addends", added, scale=5),
    on_complex("complex borders", lambda z, i: F.pad(z, (1, 2), "reflect").index_fill(0, i, 2j), *Z, indices("b", "2")),
    on_complex(
        "magnitudes", lambda z: (z.abs(), z.angle(), z.sgn(), z.norm()), *[stepped("bc")] * 2, skip=("second order",)
    ),
    on_complex("conjugates", lambda z: (z.conj() * z[0], z.conj().imag * 2, z.conj_physical(), z.mH.resolve_conj())),
    on_complex("complex products", lambda z: (z @ z.mH, z @ z[0], z[0].vdot(z[0]), F.linear(z, z, z[:, 0])), scale=5),
    on_complex(
        "complex movement", lambda z: torch.cat([z.T.roll(1, 0), F.pad(z.T, (0, 0, 1, 0))]).tril().sum(0).cumsum(0)
    ),
    on_complex("complex lookups", lambda z, i: torch.where(z.real > 0, z, 1j)[i].mean(), *Z, indices("b", "7")),
    on_complex(
        "complex comparisons", lambda z: (z == z[0], z != 0, z.isnan(), z.isinf(), z.bool()), *[stepped("bc")] * 2
    ),
    on_complex("complex conversions", lambda z: (z.cdouble().cfloat(), z.real.cfloat()), scale=1e5),
    on_complex("complex32", lambda z: (z.chalf() * 2).cfloat(), *[stepped("bc")] * 2, skip=("second order",)),
    on_complex("complex writes", written),
    on_complex("complex factories", made),
    Row("polar", torch.polar, stepped("bc"), normal("c"), dtypes=WIDE, skip=("second order",)),
    Row(
        "pairs as complex",
        lambda x: torch.view_as_real(torch.view_as_complex(x.contiguous()) * 1j),
        normal("bc2"),
        dtypes=WIDE,
    ),
]
TRANSFORMS = [
    Row("rfft and irfft", lambda x: fft.irfft(fft.rfft(x, 24) ** 2, 21), normal("bc"), dtypes=WIDE, scale=10),
    Row("fft2", lambda x: fft.ifft(fft.fft2(x, norm="ortho") * x, dim=0), normal("abc"), dtypes=WIDE, scale=5),
    Row(
        "stft",
        lambda x: torch.stft(x, 4, 2, window=x[0, :4].detach(), return_complex=True).abs(),
        normal("b9"),
        dtypes=WIDE,
        scale=5,
    ),
    on_complex("istft", lambda z: torch.istft(z, 8, 3, window=z.real.new_ones(8)), *[normal("5c")] * 2, scale=5),
    on_complex(
        "a complex solve", lambda z: torch.linalg.solve(z @ z.mH + torch.eye(len(z), device=z.device), z), scale=20
    ),
]
