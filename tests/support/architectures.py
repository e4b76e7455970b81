"""Hugging Face architectures at a tiny size, with random weights, and a batch with labels for each."""

import dataclasses
import re
from collections.abc import Callable

import torch

WORDS, CLASSES, SIDE = 96, 3, 32
ENCODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
TEXT = ENCODER | {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2}
EXPERTS = DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2}
BOTH_HALVES = {"vocab_size": WORDS, "d_model": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 48))
}
PATCHES = ENCODER | {"image_size": SIDE, "patch_size": 8}
STAGES = {"depths": [1, 1], "hidden_sizes": [8, 16]}
IMAGE_TOKEN = WORDS - 1
_RATES = re.compile(r"dropout|pdrop|drop_path")


def text():
    """Two sentences, of which the second is padded."""
    tokens, mask = torch.randint(3, IMAGE_TOKEN, (2, 12)), torch.ones(2, 12, dtype=torch.int64)
    mask[1, 9:] = 0
    return {"input_ids": tokens * mask, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}


def pixels():
    return torch.randn(2, 3, SIDE, SIDE)


def images():
    return {"pixel_values": pixels(), "labels": torch.randint(CLASSES, (2,))}


def segmented_images():
    return {"pixel_values": pixels(), "labels": torch.randint(CLASSES, (2, SIDE, SIDE))}


def captioned_images():
    batch = text() | {"pixel_values": pixels(), "return_loss": True}
    del batch["labels"]
    return batch


def text_around_images():
    batch = text() | {"pixel_values": pixels()}
    batch["input_ids"][:, 1:5], batch["labels"][:, 1:5] = IMAGE_TOKEN, -100
    return batch


def spectrograms():
    return {"input_features": torch.randn(2, 8, 20), "labels": text()["labels"]}


def waves():
    return {"input_values": torch.randn(2, 400), "labels": text()["labels"][:, 5:]}


@dataclasses.dataclass(frozen=True)
class Architecture:
    task: str
    """What follows `AutoModel` in the name of the class that builds it."""
    batch: Callable[[], dict]
    sizes: dict


def masked(**sizes):
    return Architecture("ForMaskedLM", text, TEXT | sizes)


def causal(base=DECODER, **sizes):
    return Architecture("ForCausalLM", text, base | sizes)


def classifier(base, **sizes):
    return Architecture("ForImageClassification", images, base | sizes | {"num_labels": CLASSES})


ARCHITECTURES = {
    "bert": masked(),
    "roberta": masked(),
    "albert": masked(embedding_size=16, num_hidden_layers=2),
    "deberta-v2": masked(relative_attention=True, position_buckets=8, pos_att_type=["p2c", "c2p"]),
    "modernbert": masked(num_hidden_layers=2, local_attention=4, cls_token_id=1, sep_token_id=2),
    "gpt2": causal(TEXT),
    "llama": causal(),
    "qwen3": causal(head_dim=8),
    "gemma2": causal(head_dim=8, num_hidden_layers=2, sliding_window=4),
    "phi3": causal(),
    "gpt_neox": causal(TEXT),
    "opt": causal(TEXT, ffn_dim=48, word_embed_proj_dim=16),
    "bloom": causal(TEXT),
    "t5": Architecture(
        "ForSeq2SeqLM",
        text,
        {"vocab_size": WORDS, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "decoder_start_token_id": 0},
    ),
    "bart": Architecture("ForSeq2SeqLM", text, BOTH_HALVES),
    "vit": classifier(PATCHES),
    "dinov2": classifier(PATCHES, image_size=48),
    "swin": classifier({}, image_size=SIDE, embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=4),
    "convnext": classifier(STAGES, num_stages=2),
    "resnet": classifier(STAGES, embedding_size=8),
    "segformer": Architecture(
        "ForSemanticSegmentation",
        segmented_images,
        STAGES
        | {"num_encoder_blocks": 2, "sr_ratios": [2, 1], "num_attention_heads": [1, 2], "decoder_hidden_size": 16}
        | {"patch_sizes": [7, 3], "strides": [4, 2], "mlp_ratios": [2, 2], "num_labels": CLASSES},
    ),
    "clip": Architecture("", captioned_images, {"text_config": TEXT, "vision_config": PATCHES, "projection_dim": 16}),
    "llava": Architecture(
        "ForImageTextToText",
        text_around_images,
        {
            "text_config": DECODER | {"model_type": "llama"},
            "vision_config": PATCHES | {"model_type": "clip_vision_model", "patch_size": 16, "num_hidden_layers": 2},
            "image_token_index": IMAGE_TOKEN,
        },
    ),
    "whisper": Architecture(
        "ForSpeechSeq2Seq",
        spectrograms,
        BOTH_HALVES | {"num_mel_bins": 8, "max_source_positions": 10, "decoder_start_token_id": 1},
    ),
    "wav2vec2": Architecture(
        "ForCTC",
        waves,
        TEXT
        | {"conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3]}
        | {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2},
    ),
    "mixtral": causal(EXPERTS),
    "deepseek_v3": causal(
        TEXT | {"num_key_value_heads": 4, "first_k_dense_replace": 0, "moe_intermediate_size": 16},
        **{"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2},
        **{"q_lora_rank": 16, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8},
    ),
    "gpt_oss": causal(EXPERTS, head_dim=8, num_hidden_layers=2, sliding_window=4),
    "mamba": causal(TEXT, state_size=4),
    "mamba2": causal(TEXT, state_size=4, num_heads=4, head_dim=16, n_groups=2, chunk_size=8),
}
"""By model type. A second layer is there where it differs from the first, or shares its weights."""


def _without_dropout(config):
    """Our masks are not eager's. Everything else keeps its default, dropped layers and caches included."""
    for name, value in config.to_dict().items():
        if _RATES.search(name) and value:
            setattr(config, name, 0.0)
    for part in config.sub_configs:
        _without_dropout(getattr(config, part))


def create(name, **options):
    """The model, in training mode."""
    import transformers

    architecture = ARCHITECTURES[name]
    config = transformers.AutoConfig.for_model(name, **architecture.sizes, **options)
    _without_dropout(config)
    model = getattr(transformers, f"AutoModel{architecture.task}").from_config(config)
    with torch.no_grad():
        # Layers that start at or near zero would hide the gradients of those before them.
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model.train()
