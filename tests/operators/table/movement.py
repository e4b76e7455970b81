"""Views, operators that rearrange elements, and tensors made from nothing."""

import torch
import torch.nn.functional as F

from tests.operators.rows import EVERY, NUMBERS, Row, normal
from tests.support.harness import FLOATS

X, MATRIX = normal("abc"), normal("bc")


def moving(name, function, *samples):
    return Row(name, function, *(samples or [X]), dtypes=EVERY)


def patched(x, y):
    x = x.clone()
    x[:, 1:3] = y
    x[0].mul_(x[-1].clone())
    return x


MOVEMENT = [
    Row("view", lambda x: x.view(x.shape[2], x.shape[0] * x.shape[1]).clone(), X, dtypes=EVERY, skip=("strided",)),
    moving("reshape of a transpose", lambda x: x.transpose(0, -1).reshape(x.numel())),
    moving("flatten and unflatten", lambda x: x.flatten(0, 1).unflatten(1, (2, 3)).mT.contiguous(), normal("ab6")),
    moving("squeeze", lambda x: x.unsqueeze(-1)[None].squeeze((0, -1)).squeeze().clone()),
    moving("permute", lambda x: x.permute(-1, 0, 1).contiguous()),
    moving("t", lambda x: x.t().contiguous(), MATRIX),
    moving("expand", lambda x: x.expand(2, -1, 4, -1).contiguous(), normal("a1c")),
    moving("slice", lambda x: x[1:, :-1, 2:11:3].clone()),
    moving("slice from the end", lambda x: (x[..., -4:].clone(), x[:, -100:100].clone(), x[2:1].clone())),
    moving("select", lambda x: x[-1, :, 0].clone()),
    moving("narrow", lambda x: x.narrow(-1, 1, x.shape[-1] // 2).clone()),
    moving("unbind", lambda x: x.unbind(1)[2].clone(), normal("a4c")),
    moving("split", lambda x: [part.clone() for part in x.split(3, 1)[::2]], normal("a7c")),
    moving("split by sizes", lambda x: [part.clone() for part in x.split([1, 0, x.shape[-1] - 1], -1)]),
    moving("chunk", lambda x: [part.clone() for part in x.chunk(2, -1)]),
    moving("unsafe_split_with_sizes", lambda x: x.unsafe_split_with_sizes([2, x.shape[1] - 2], 1)[1].clone()),
    moving("unsafe_chunk", lambda x: [part.clone() for part in x.unsafe_chunk(2, -1)]),
    moving("diagonal", lambda x: (x.diagonal(1, -1, 0).clone(), x.diagonal(-1, 1, 2).clone())),
    moving("cat", lambda x, y: torch.cat([x, y, x], -2), X, normal("a2c")),
    moving("cat with nothing", lambda x: torch.cat([x.new_empty(0), x, x[:0]])),
    moving("stack", lambda x, y: torch.stack([x, y], -1), X, X),
    moving("slice_scatter", lambda x, y: x.slice_scatter(y, -1, -3, -1), X, normal("ab2")),
    moving("select_scatter", lambda x, y: x.select_scatter(y, 0, -1), X, MATRIX),
    moving("writes to slices", patched, X, normal("2c")),
    moving("flip", lambda x: x.flip(0, -1)),
    Row("roll", lambda x: (x.roll((1, -7), (0, -1)), x.roll(4)), X, dtypes=EVERY),
    moving("repeat", lambda x: x.repeat(2, 1, 3), MATRIX),
    moving("tile", lambda x: x.tile(2)),
    moving("repeat_interleave", lambda x: x.repeat_interleave(2, 1)),
    moving("tril", lambda x: (x.tril(), x.tril(-2))),
    moving("triu", lambda x: x.triu(3)),
    moving("pad", lambda x: F.pad(x, (1, 2, 0, 3), value=1)),
    moving("pad and crop", lambda x: F.pad(x, (-2, 1, 1, -1))),
    Row("pad around", lambda x: F.pad(x, (2, 1), "circular"), X),
    *(
        Row(f"pad {rank} axes by {mode}", lambda x, a=(2, 1) * rank, mode=mode: F.pad(x, a, mode), normal(axes))
        for mode in ("reflect", "replicate")
        for rank, axes in enumerate(("ac", "abc", "2abc"), 1)
    ),
]

IMAGE = normal("2abc")


def resized(mode, axes, **options):
    name = f"{mode} of {len(axes) - 2} axes, " + ", ".join(f"{key}={value}" for key, value in options.items())
    # PyTorch's own shape function for these fails on an empty batch, so the module runs eagerly.
    skip = ("no rows",) if mode.startswith("nearest") and len(axes) != 4 else ()
    return Row(name, lambda x: F.interpolate(x, mode=mode, **options), normal(axes), scale=2, skip=skip)


def folded(x):
    return F.fold(x, (5, 6), (2, 3), dilation=(2, 1), padding=(1, 2), stride=(1, 2))


IMAGES = [
    Row("nearest, doubled", lambda x: F.interpolate(x, scale_factor=2), IMAGE, dtypes=(*FLOATS, torch.uint8)),
    resized("nearest", "abc", size=26),
    resized("nearest", "a2bb4", scale_factor=(3, 0.5, 1.7)),
    resized("nearest-exact", "abc", scale_factor=3),
    resized("nearest-exact", "2abc", size=(7, 6)),
    resized("nearest-exact", "a2bb4", size=(2, 9, 4)),
    resized("linear", "abc", scale_factor=2.5, recompute_scale_factor=True),
    resized("bilinear", "2abc", scale_factor=2),
    resized("bilinear", "2abc", size=(1, 25), align_corners=True),
    resized("trilinear", "a2bb4", scale_factor=(2, 0.5, 1.3)),
    resized("bicubic", "2abc", size=(8, 7)),
    resized("bicubic", "2abc", scale_factor=(1, 2), align_corners=True),
    moving("pixel_shuffle", lambda x: F.pixel_shuffle(x, 2), normal("a8bc")),
    moving("pixel_unshuffle", lambda x: F.pixel_unshuffle(x, 3), normal("a63")),
    moving("channel_shuffle", lambda x: F.channel_shuffle(x, 3), normal("a6bc")),
    moving("unfold", lambda x: (x.unfold(-1, 3, 2).clone(), x.unfold(1, 1, 2).clone())),
    Row("unfold into patches", lambda x: F.unfold(x, (2, 3), (2, 1), (1, 2), (1, 2)), IMAGE),
    Row("unfold one image", lambda x: F.unfold(x, 2, stride=2), X),
    Row("fold", lambda x: folded(x.flatten(-2)), normal("a654")),
]

FACTORIES = [
    moving("like", lambda x: (torch.zeros_like(x), torch.ones_like(x), torch.full_like(x, 1))),
    moving("new", lambda x: (x.new_zeros(x.shape[1:]), x.new_ones(2), x.new_full((2, 3), 1))),
    Row(
        "by shape",
        lambda x: x * torch.ones((), device=x.device) + torch.zeros(1).to(x) + torch.full(x.shape, 2).to(x),
        X,
        dtypes=NUMBERS,
    ),
    moving("empty, then filled", lambda x: (torch.empty_like(x).copy_(x), x.new_empty(2).fill_(1))),
    moving("empty by shape", lambda x: torch.empty(2, device=x.device).zero_()),
    moving("empty by strides", lambda x: torch.empty_strided((2, 3), (1, 2), device=x.device).zero_()),
    moving("fill with a tensor", lambda x, y: x.clone().fill_(y), X, normal("")),
    Row("arange", lambda x: x + torch.arange(x.shape[-1], dtype=x.dtype, device=x.device), X, dtypes=NUMBERS),
    Row("arange by steps", lambda x: [torch.arange(*b, device=x.device) for b in [(9, 1, -3), (0.1, 2, 0.3), (2.5,)]]),
    Row("eye", lambda x: x + torch.eye(*x.shape, dtype=x.dtype, device=x.device), MATRIX, dtypes=EVERY),
    Row("sizes as numbers", lambda x: (x * x.shape[0] + x.numel()) / x.shape[-1], X),
]
