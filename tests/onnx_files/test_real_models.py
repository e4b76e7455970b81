"""Files that exporters wrote, against ONNX Runtime."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sdfg_opt
from sdfg_opt import from_onnx
from tests.onnx_files.models import assert_matches_onnxruntime, assert_same, builds_of

pytestmark = pytest.mark.sweep


def test_minilm_gives_onnxruntimes_embeddings():
    hub = pytest.importorskip("huggingface_hub")
    try:
        path = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except OSError as error:
        pytest.skip(f"The model cannot be downloaded: {error}")
    module = from_onnx(path, strict=True, dynamic=True)
    builds = builds_of(module)
    for batch, length in ((2, 9), (3, 40)):
        tokens, mask = torch.randint(1000, 30000, (batch, length)), torch.ones(batch, length, dtype=torch.int64)
        mask[0, length // 2 :] = 0
        assert_matches_onnxruntime(module, path, tokens, mask, torch.zeros_like(tokens))
    assert len(builds) == 1


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 8, 3, 2, 1), nn.GroupNorm(2, 8)
        self.depthwise, self.up = nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.ConvTranspose2d(8, 4, 2, 2)
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        x = F.hardswish(self.norm(self.stem(F.pad(x, (1, 1, 1, 1), "reflect"))))
        y = F.interpolate(F.max_pool2d(self.depthwise(x), 2, ceil_mode=True), size=x.shape[2:], mode="bilinear")
        return self.head(F.adaptive_avg_pool2d(self.up(x + y), 1).flatten(1))


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent = nn.LSTM(6, 4, batch_first=True, bidirectional=True)
        self.qkv, self.norm = nn.Linear(8, 24), nn.LayerNorm(8)

    def forward(self, x):
        x = self.norm(self.recurrent(x)[0])
        q, k, v = (part.view(*x.shape[:2], 2, 4).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        future = torch.arange(x.shape[1]).unsqueeze(1) < torch.arange(x.shape[1])
        return F.gelu((q @ k.transpose(2, 3)).masked_fill(future, -1e9).softmax(-1) @ v)[:, :, -1]


@pytest.mark.filterwarnings("ignore:You are using the legacy", "ignore:Exporting a model", "ignore:Constant folding")
@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize(("kind", "shape"), [(Vision, (2, 3, 12, 14)), (Text, (2, 3, 6))])
def test_an_exported_module_trains_as_the_original(kind, shape, opset):
    original, x, file = kind(), torch.randn(shape, requires_grad=True), io.BytesIO()
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "do_constant_folding": False}
    torch.onnx.export(original, (x,), file, opset_version=opset, dynamo=False, **options)
    module = from_onnx(file.getvalue(), strict=True)
    weights = dict(original.named_parameters())
    shared = [name for name in weights if name in module.initializers and "norm" not in name]
    assert len(shared) == len(weights) - 2
    actual, expected = module(x), original(x)
    assert_same(actual, expected)
    assert_same(
        torch.autograd.grad(actual.square().sum(), [x, *(module.initializers[name] for name in shared)]),
        torch.autograd.grad(expected.square().sum(), [x, *(weights[name] for name in shared)]),
        1e-4,
    )
    if opset == 20:
        assert sdfg_opt.build(module, x, target="cuda:sm_90").backward.ptx
