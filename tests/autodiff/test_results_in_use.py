"""The vertices of several results together with saved tensors, saved modules and DDP."""

import gc
import json
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import grad

import sdfg_opt
from sdfg_opt.tools.shipping import container
from tests.autodiff.programs import (
    F64,
    features_and_loss,
    total,
)
from tests.support.harness import assert_close, leaf, optimized, saved_by


def test_saved_tensors_are_freed_though_an_unused_result_lives():
    def function(x, w):
        features = (x * 2).sin() @ w
        return features, w.exp()

    module, x, w, results = optimized(function), leaf(3, 3), leaf(3, 3), []
    gc.disable()
    try:
        module(x, w)
        saved = saved_by(lambda: results.extend(module(x * 1, w)))
        assert len({tensor.data_ptr() for tensor in saved}) == len(saved)
        others = [weakref.ref(tensor) for tensor in saved if tensor is not w]
        del saved
        results.clear()
        assert others and not any(tensor() is not None for tensor in others)
    finally:
        gc.enable()
    packed = []

    def pack(tensor):
        box = torch.nn.ParameterDict()
        box.tensor = [tensor.detach()]
        packed.append((weakref.ref(box), tensor is w))
        return box

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda box: box.tensor[0]):
        features, unused = module(x, w)
    features.sum().backward()
    assert [is_weight for box, is_weight in packed if box() is not None] == [True]
    assert_close(grad(unused.sum(), w)[0], w.detach().exp())


def test_a_loaded_module_is_cut_where_it_was_before_saving(tmp_path):
    def experiment(module):
        features, loss = module(x, w)
        return grad(loss + features.sum(), [features, x, w])

    module, x, w = optimized(features_and_loss), leaf(3, 3, dtype=F64), leaf(3, 3, dtype=F64)
    module(x, w)
    sdfg_opt.save(module, tmp_path / "uncut")
    loaded = sdfg_opt.load(tmp_path / "uncut")
    assert_close(grad(loaded(x, w)[1], w)[0], grad(features_and_loss(x, w)[1], w)[0])
    assert_close(grad(loaded(x.detach(), w)[1], w)[0], grad(features_and_loss(x, w)[1], w)[0])
    with pytest.raises(sdfg_opt.UnsupportedError, match=r"a result that feeds another.*before saving"):
        experiment(loaded)
    experiment(module)
    sdfg_opt.save(module, tmp_path / "cut")
    for mine, theirs in zip(experiment(sdfg_opt.load(tmp_path / "cut")), experiment(features_and_loss), strict=True):
        assert_close(mine, theirs)


def test_a_file_of_format_1_trains_and_refuses_to_be_cut(tmp_path):
    module, x, w = optimized(features_and_loss), leaf(3, 3, dtype=F64), leaf(3, 3, dtype=F64)
    module(x, w)
    sdfg_opt.save(module, tmp_path / "module")
    files = container.read(tmp_path / "module")
    manifest = json.loads(files["manifest.json"])
    del manifest["variants"][0]["epilogue"]["vertices"]
    files["manifest.json"] = json.dumps(manifest).encode()
    for name in (name for name in files if name.endswith("/interface")):
        files[name] = json.dumps(dict(list(json.loads(files[name]).items())[:5])).encode()
    container.write(tmp_path / "module", files)
    loaded = sdfg_opt.load(tmp_path / "module")
    assert_close(grad(total(loaded(x, w)), x)[0], grad(total(features_and_loss(x, w)), x)[0])
    features, loss = loaded(x, w)
    features.register_hook(torch.neg)
    assert_close(grad(features.sum(), x, retain_graph=True)[0], x.detach().tanh().square() - 1)
    with pytest.raises(sdfg_opt.UnsupportedError, match="Save the module again"):
        loss.backward()
    features, loss = loaded(x, w)
    with pytest.raises(sdfg_opt.UnsupportedError, match="Save the module again"):
        grad(loss + features.sum(), features)


@pytest.mark.skipif(not torch.distributed.is_available(), reason="PyTorch was built without distributed training")
def test_ddp_finds_the_parameters_of_an_unused_result(tmp_path):
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk, self.head = nn.Linear(3, 3), nn.Linear(3, 1)

        def forward(self, x):
            features = self.trunk(x).tanh()
            return features, self.head(features)

    def gradients(decorate):
        torch.manual_seed(0)
        model, found = nn.parallel.DistributedDataParallel(decorate(Heads()), find_unused_parameters=True), []
        for used in (0, 1, 0):
            model.zero_grad()
            model(torch.randn(4, 3))[used].square().sum().backward()
            found += [parameter.grad for parameter in model.parameters()]
        return found

    torch.distributed.init_process_group("gloo", f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    try:
        for mine, theirs in zip(gradients(optimized), gradients(lambda module: module), strict=True):
            assert_close(mine, theirs)
    finally:
        torch.distributed.destroy_process_group()
