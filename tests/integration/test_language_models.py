"""Unmodified Hugging Face models, used as people use them."""

import copy

import pytest
import torch

from tests.integration.common import counting
from tests.support.harness import assert_close, assert_matches_eager, leaf, optimized, saved_by
from tests.support.idioms import language_model
from tests.support.silent_faults import Net


def loss_of(model, **keywords):
    return Net(lambda self, tokens: self.model(tokens, labels=tokens, use_cache=False, **keywords).loss, model=model)


def generate(model, prompt, count, **options):
    options |= {"attention_mask": torch.ones_like(prompt), "pad_token_id": 0, "eos_token_id": None}
    return model.generate(prompt, max_new_tokens=count, do_sample=False, **options)


@pytest.mark.sweep
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["llama", "mistral", "mixtral"])
def test_generation_needs_three_builds(family, cache):
    eager, builds, options = language_model(family, layers=1).eval(), [], {"cache_implementation": cache}
    ours = optimized(copy.deepcopy(eager))
    ours.append_post_compile_hook("count", builds.append)
    for length, count in ((5, 8), (5, 12), (7, 3), (4, 20)):
        prompt = torch.randint(3, 96, (1, length))
        assert torch.equal(generate(ours, prompt, count, **options), generate(eager, prompt, count, **options))
    assert len(builds) == 3


@pytest.mark.sweep
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_past_a_sliding_window(cache):
    eager = language_model("mistral", layers=1, sliding_window=8).eval()
    ours, prompt = optimized(copy.deepcopy(eager)), torch.randint(3, 96, (1, 5))
    builds = counting(ours)
    assert torch.equal(*(generate(model, prompt, 20, cache_implementation=cache) for model in (ours, eager)))
    assert len(builds) <= 5


@pytest.mark.sweep
def test_asking_for_hidden_states_spoils_no_later_call():
    eager, tokens = language_model("llama").eval(), torch.randint(96, (2, 8))
    ours = optimized(copy.deepcopy(eager))
    for wanted in (False, True, True, False):
        mine, theirs = (model(tokens, use_cache=False, output_hidden_states=wanted) for model in (ours, eager))
        for pair in zip(*([each.logits, *(each.hidden_states or ())] for each in (mine, theirs)), strict=True):
            assert_close(*pair)
    assert mine.logits.grad_fn.name() != theirs.logits.grad_fn.name()


@pytest.mark.sweep
def test_hidden_states_of_a_generation():
    eager, prompt = language_model("llama", layers=1).eval(), torch.randint(3, 96, (1, 5))
    ours, wanted = optimized(copy.deepcopy(eager)), {"output_hidden_states": True, "return_dict_in_generate": True}
    torch.testing.assert_close(*(generate(model, prompt, 4, **wanted).hidden_states for model in (ours, eager)))
    assert torch.equal(generate(ours, prompt, 4), generate(eager, prompt, 4))


def frozen_embeddings(model):
    model.get_input_embeddings().requires_grad_(False)
    return model


def low_rank_adapters(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config)


@pytest.mark.sweep
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("adapt", [frozen_embeddings, low_rank_adapters])
def test_fine_tuning_with_checkpointing(adapt, reentrant):
    model, tokens = adapt(language_model("llama")).train(), torch.randint(96, (2, 8))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    ours, eager = optimized(copy.deepcopy(loss_of(model))), loss_of(model)
    losses = [module(tokens) for module in (ours, eager)]
    assert_close(*losses)
    sum(losses).backward()
    for mine, theirs in zip(ours.parameters(), eager.parameters(), strict=True):
        assert_close(mine.grad, theirs.grad, 20)

    def saved_bytes(module):
        weights = {tensor.data_ptr() for tensor in module.parameters()}
        return sum(tensor.nbytes for tensor in saved_by(lambda: module(tokens)) if tensor.data_ptr() not in weights)

    assert saved_bytes(ours) <= saved_bytes(eager)


EXPERTS = {
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8},
}


def experts(family):
    model = language_model(family, layers=1, num_experts_per_tok=2, **EXPERTS[family])
    return loss_of(model, output_router_logits=True), torch.randint(96, (2, 8))


@pytest.mark.sweep
@pytest.mark.parametrize("family", EXPERTS)
def test_a_mixture_of_experts(family):
    assert_matches_eager(*experts(family), scale=20)


@pytest.mark.sweep
def test_a_mixture_of_experts_in_bfloat16_is_as_accurate_as_eager():
    eager, tokens = experts("mixtral")
    ours, exact = optimized(copy.deepcopy(eager.bfloat16())), copy.deepcopy(eager).float()
    steps = []
    for module in (ours, eager, exact):
        loss = module(tokens)
        steps.append([loss, *torch.autograd.grad(loss, list(module.parameters()))])
    for mine, theirs, truth in zip(*steps, strict=True):
        assert mine.dtype == theirs.dtype
        assert (mine - truth).norm() <= max(2 * (theirs - truth).norm(), truth.norm() / 256)


@pytest.mark.skipif(not hasattr(torch.nn.functional, "grouped_mm"), reason="this PyTorch lacks it")
def test_a_grouped_product_is_a_planned_call():
    def grouped(x, weights, ends):
        return torch.nn.functional.grouped_mm(x.sin(), weights.mT, offs=ends).tanh()

    assert_matches_eager(grouped, leaf(6, 4), leaf(3, 8, 4), torch.tensor([1, 1, 6], dtype=torch.int32))
