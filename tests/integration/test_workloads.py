"""The benchmarks' modules, at sizes that are small and awkward."""

import pytest
import torch
from torch import nn

from benchmarks import workloads as w
from tests.support.harness import assert_matches_eager, kernels_in, leaf

# The module, its arguments, and the most kernels that its forward and its backward graph may have.
SMALL = {
    "mish": lambda: (w.Mish(), (leaf(2, 3, 7, 5),), 1, 1),
    "swish": lambda: (w.Swish(), (leaf(2, 3, 7, 5),), 1, 1),
    "hardswish": lambda: (w.HardSwish(), (w.channels_last(2, 3, 7, 5),), 1, 1),
    "bias_gelu": lambda: (w.BiasGelu(37), (leaf(150, 37),), 1, 1),
    "swiglu": lambda: (w.SwiGlu(), (leaf(9, 42),), 1, 1),
    "rms_norm": lambda: (w.RmsNorm(37), (leaf(150, 37),), 1, 1),
    "add_layer_norm": lambda: (w.AddLayerNorm(37), (leaf(150, 37), leaf(150, 37)), 1, 1),
    "masked_softmax": lambda: (w.MaskedSoftmax(), (leaf(2, 3, 19, 19), torch.ones(19, 19).triu(1).bool()), 1, 1),
    "cross_entropy": lambda: (nn.CrossEntropyLoss(), (leaf(21, 333), torch.randint(333, (21,))), 2, 3),
    "lstm_gates": lambda: (w.LstmGates(), (leaf(5, 76), leaf(5, 19)), 1, 1),
    "batch_norm_swish": lambda: (nn.Sequential(nn.BatchNorm2d(6), w.Swish()), (leaf(3, 6, 5, 7),), 2, 1),
    "milstm_cell": lambda: (w.MiLstmCell(10), (leaf(7, 10), leaf(7, 10), leaf(7, 10)), 1, 2),
}


@pytest.mark.in_ci(emulated=2)
@pytest.mark.parametrize("name", SMALL)
def test_workload(name, device):
    module, args, forward, backward = SMALL[name]()
    module = assert_matches_eager(module, *args, device=device)
    assert len(kernels_in(module.forward_sdfg)) <= forward
    products = sum(kernel.label == "MatMul" for kernel in kernels_in(module.backward_sdfg))
    assert len(kernels_in(module.backward_sdfg)) - products <= backward


def language_model(family):
    hf = pytest.importorskip("transformers")
    size = {"vocab_size": 50, "hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    # Our dropout masks are not eager's.
    if family == "bert":
        config = hf.BertConfig(intermediate_size=40, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **size)
        return w.LanguageLoss(hf.BertForMaskedLM(config)).train()
    if family == "gpt2":
        rates = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        config = hf.GPT2Config(use_cache=False, bos_token_id=0, eos_token_id=0, **rates, **size)
        return w.LanguageLoss(hf.GPT2LMHeadModel(config)).train()
    return w.LanguageLoss(hf.LlamaForCausalLM(hf.LlamaConfig(intermediate_size=40, use_cache=False, **size))).train()


@pytest.mark.in_ci(cpu=1, emulated=0)
@pytest.mark.parametrize("family", ["bert", pytest.param("gpt2", marks=pytest.mark.sweep), "llama"])
def test_language_model(family, device):
    assert_matches_eager(language_model(family), torch.randint(50, (3, 9)), device=device)


def test_one_build_of_gpt2_serves_all_batch_sizes_and_lengths():
    builds = []
    module = assert_matches_eager(
        language_model("gpt2"),
        torch.randint(50, (3, 9)),
        dynamic=True,
        prepare=lambda module: module.append_post_compile_hook("count", builds.append),
    )
    for shape in [(2, 17), (5, 4), (1, 33)]:
        assert_matches_eager(module, torch.randint(50, shape))
    assert len(builds) == 1


@pytest.mark.sweep
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_two_bidirectional_recurrent_layers(layer, device):
    assert_matches_eager(layer(5, 6, num_layers=2, bidirectional=True), leaf(4, 3, 5), device=device)


@pytest.mark.parametrize(("layer", "options"), [(nn.LSTM, {"num_layers": 2}), (nn.GRU, {"bidirectional": True})])
def test_a_short_recurrence(layer, options):
    assert_matches_eager(layer(5, 6, **options), leaf(2, 3, 5))
