"""The configs that each family was published with: at their size on the meta device, and scaled down for real."""

from copy import deepcopy

import pytest
import torch

import functrain as ft
from helpers import assert_close, bundle_of, stock, tokens
from llama_cpp import log_probabilities, needs_llama_cpp

SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"


def config(family, *sizes, **others):
    return {"model_type": family, **dict(zip(SIZES.split(), sizes, strict=True)), **others}


PUBLISHED = {
    "gemma-3-270m": config(
        "gemma3_text", 262144, 640, 2048, 18, 4, 1, head_dim=256, query_pre_attn_scalar=256, sliding_window=512,
        max_position_embeddings=32768, _sliding_window_pattern=6, attn_logit_softcapping=None,
        layer_types=(["sliding_attention"] * 5 + ["full_attention"]) * 3, use_bidirectional_attention=False,
        rope_parameters={
            "full_attention": {"rope_theta": 1e6, "rope_type": "default"},
            "sliding_attention": {"rope_theta": 1e4, "rope_type": "default"},
        },
    ),
    "Phi-4-mini-instruct": config(
        "phi3", 200064, 3072, 8192, 32, 24, 8, partial_rotary_factor=0.75, sliding_window=262144,
        max_position_embeddings=131072, original_max_position_embeddings=4096, tie_word_embeddings=True,
        auto_map={"AutoConfig": "configuration_phi3.Phi3Config"}, lm_head_bias=False, full_attn_mod=1,
        rope_scaling={"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [1.118**n for n in range(48)]},
    ),
    "OLMo-2-1124-7B": config(
        "olmo2", 100352, 4096, 11008, 32, 32, 32, max_position_embeddings=4096, rms_norm_eps=1e-6, rope_theta=500000,
        rope_scaling=None, tie_word_embeddings=False,
    ),
    "SmolLM3-3B": config(
        "smollm3", 128256, 2048, 11008, 36, 16, 4, max_position_embeddings=65536, no_rope_layers=[1, 1, 1, 0] * 9,
        layer_types=["full_attention"] * 36, rope_theta=5e6, sliding_window=None, use_sliding_window=False,
        pretraining_tp=2,
    ),
    "Qwen3-30B-A3B": config(
        "qwen3_moe", 151936, 2048, 6144, 48, 32, 4, head_dim=128, moe_intermediate_size=768, num_experts=128,
        num_experts_per_tok=8, norm_topk_prob=True, mlp_only_layers=[], decoder_sparse_step=1, rope_theta=1e6,
        max_position_embeddings=40960, sliding_window=None, use_sliding_window=False, tie_word_embeddings=False,
    ),
    "Mixtral-8x7B": config("mixtral", 32000, 4096, 14336, 32, 32, 8, num_local_experts=8, num_experts_per_tok=2),
    "granite-3.1-1b-a400m": config(
        "granitemoe", 49155, 1024, 512, 24, 16, 8, num_local_experts=32, num_experts_per_tok=8, rope_theta=1.5e6,
        attention_multiplier=0.015625, embedding_multiplier=12.0, logits_scaling=6.0, residual_multiplier=0.22,
        max_position_embeddings=131072, router_aux_loss_coef=0.0, tie_word_embeddings=True,
    ),
}  # fmt: skip


def scaled_down(config):
    """With the same groups of heads, experts and kinds of layer."""
    heads, layers = config["num_attention_heads"] // config["num_key_value_heads"], min(6, config["num_hidden_layers"])
    small = {"vocab_size": 256, "hidden_size": 32 * heads, "intermediate_size": 32, "moe_intermediate_size": 32}
    small |= {"num_attention_heads": heads, "num_key_value_heads": 1, "num_hidden_layers": layers, "head_dim": 32}
    small |= {name: config[name][:layers] for name in ("layer_types", "no_rope_layers") if name in config}
    if rope := config.get("rope_scaling"):
        small["rope_scaling"] = {name: x[:12] if isinstance(x, list) else x for name, x in rope.items()}
    return deepcopy(config) | small | {"pad_token_id": None, "bos_token_id": 0, "eos_token_id": 0}


@pytest.mark.parametrize("name", PUBLISHED)
def test_our_weights_have_the_names_and_shapes_of_transformers(name):
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(**deepcopy(PUBLISHED[name])))
    params = ft.models.from_stock_weights(ft.models.decoder(PUBLISHED[name]), dict(theirs.named_parameters()))
    assert ft.tree.size(params) == theirs.num_parameters()


@needs_llama_cpp
@pytest.mark.parametrize("name", PUBLISHED)
def test_scaled_down_it_runs_in_transformers_and_llama_cpp(name, corpus, tmp_path):
    base = bundle_of(scaled_down(PUBLISHED[name]))
    base.params.update({key: leaf / 3 for key, leaf in base.params.items() if leaf.ndim == 2 and "router" not in key})
    ft.save(tmp_path / "model", base)
    assert "auto_map" not in (tmp_path / "model/config.json").read_text()
    assert_close(stock(tmp_path / "model")(tokens()).logits, base.model.apply(base.params, tokens()), 1e-4)
    ft.save(tmp_path / "m.gguf", base, dtype="float32")
    theirs, ours = log_probabilities(tmp_path / "m.gguf", base, corpus, chunks=2)
    assert (theirs - ours).abs().mean() < 0.003
