"""Granite, dense or with experts: Llama with multipliers on the embedding, the scores, the branches and the logits."""

from dataclasses import replace

from functrain.errors import InputError
from functrain.models._decoder.config import Config
from functrain.models._decoder.families import llama
from functrain.models._decoder.families._family import HFConfig, count, number, read_mixture
from functrain.models._decoder.families.mixtral import write_mixture


def _read_config(hf: HFConfig) -> Config:
    names = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
    embed, scores, residual, divisor = values = [number(hf, name, 1) for name in names]
    if not all(values):
        raise InputError(f"The model's config has {names[values.index(0)]} = 0; it must be above zero.")
    config = replace(
        llama.read_like_llama(hf),
        embed_scale=embed,
        score_scale=scores,
        attention_scale=residual,
        mlp_scale=residual,
        logit_scale=1 / divisor,
    )
    if config.family == "granite":
        return replace(config, mlp_bias=bool(hf.get("mlp_bias")))
    return replace(config, mixture=read_mixture(hf, count(hf, "num_local_experts", 8), config.mlp))


GRANITE = replace(llama.LLAMA, map_config=_read_config)
GRANITE_MOE = replace(
    GRANITE,
    write_config=write_mixture,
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
