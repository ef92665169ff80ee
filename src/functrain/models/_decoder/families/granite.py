"""Granite, dense or MoE, is Llama with multipliers on the embedding, attention scores, branches and logits."""

from dataclasses import replace

from functrain.models._decoder.config import Config
from functrain.models._decoder.families import llama
from functrain.models._decoder.families._settings import HFConfig, count, number, read_moe, wrong_value
from functrain.models._decoder.families.mixtral import write_like_mixtral


def _read_multiplier(hf: HFConfig, name: str) -> float:
    value = number(hf, name, 1)
    if value == 0:
        raise wrong_value(name, 0, "above zero")
    return value


def _read_config(hf: HFConfig) -> Config:
    residual_multiplier = _read_multiplier(hf, "residual_multiplier")
    config = replace(
        llama.read_like_llama(hf),
        embed_scale=_read_multiplier(hf, "embedding_multiplier"),
        score_scale=_read_multiplier(hf, "attention_multiplier"),
        attention_scale=residual_multiplier,
        mlp_scale=residual_multiplier,
        logit_scale=1 / _read_multiplier(hf, "logits_scaling"),
    )
    if config.family == "granite":
        return replace(config, mlp_bias=bool(hf.get("mlp_bias")))
    experts = count(hf, "num_local_experts", 8)
    return replace(config, mixture=read_moe(hf, experts, config.mlp))


GRANITE = replace(llama.LLAMA, map_config=_read_config)
GRANITE_MOE = replace(
    GRANITE,
    write_config=write_like_mixtral,
    modules=(
        llama.EMBED,
        *llama.NORMS,
        *llama.ATTENTION,
        llama.in_layer("block_sparse_moe.router.layer", "router"),
        llama.in_layer("block_sparse_moe.input_linear", "gate", "up", expert="all"),
        llama.in_layer("block_sparse_moe.output_linear", "down", expert="all"),
        llama.FINAL_NORM,
        llama.HEAD,
    ),
)
