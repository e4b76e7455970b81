"""Whole layers and models match eager."""

import pytest
import torch
from torch import nn

from tests.tracing.reference import check, leaf, recorded, targets

RECURRENT = [
    (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
    (nn.LSTM, {"num_layers": 2, "proj_size": 2, "bias": False}),
    (nn.GRU, {"num_layers": 2, "bidirectional": True, "dropout": 0.5}),
    (nn.RNN, {}),
    (nn.RNN, {"nonlinearity": "relu"}),
    (nn.LSTMCell, {}),
    (nn.GRUCell, {}),
    (nn.RNNCell, {"nonlinearity": "relu", "bias": False}),
]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("layer", "options"), RECURRENT)
def test_recurrent_layers_become_plain_operators(layer, options):
    x = leaf(2, 4) if issubclass(layer, nn.RNNCellBase) else leaf(3, 2, 4)
    traced = check(layer(4, 5, **options), x)
    assert not any(word in target for target in targets(traced) for word in ("rnn", "lstm", "gru"))


def test_an_encoder_layer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    assert targets(check(layer, leaf(2, 3, 8))).count("torch.dropout") == 4


class LanguageLoss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(input_ids=tokens, labels=tokens)


def language_model(family):
    hf = pytest.importorskip("transformers")
    size = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if family == "bert":
        return LanguageLoss(hf.BertForMaskedLM(hf.BertConfig(intermediate_size=24, **size)))
    if family == "gpt2":
        return LanguageLoss(hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False, bos_token_id=0, eos_token_id=0, **size)))
    return LanguageLoss(hf.LlamaForCausalLM(hf.LlamaConfig(intermediate_size=24, use_cache=False, **size)))


@pytest.mark.parametrize("family", ["bert", "gpt2", "llama"])
def test_language_models(family):
    check(language_model(family), torch.randint(32, (2, 5)))


@pytest.mark.xfail(torch.__version__ < "2.13", reason="attention with dropout fixes its sizes", strict=False)
@pytest.mark.sweep
def test_one_recording_of_gpt2_serves_many_batches():
    model = language_model("gpt2")
    traced = recorded(model, torch.randint(32, (2, 5)), dynamic=True)
    assert traced.examples == {"s0": 2, "s1": 5}
    for shape in [(2, 5), (4, 9), (3, 3), (1, 7)]:
        check(model, torch.randint(32, shape), traced=traced)
