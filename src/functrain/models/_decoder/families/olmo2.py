"""OLMo 2 has its norms after the branches, not before them. Its query and key norms each span all heads."""

from dataclasses import replace

from functrain.models._decoder.config import Config
from functrain.models._decoder.families import llama
from functrain.models._decoder.families._settings import HFConfig


def _read_config(hf: HFConfig) -> Config:
    config = llama.read_like_llama({"vocab_size": 50304, "rms_norm_eps": 1e-5, **hf})
    return replace(config, pre_norm=False, post_norm=True, qk_norm=True, qk_norm_spans_heads=True)


OLMO2 = replace(
    llama.LLAMA,
    map_config=_read_config,
    modules=(llama.EMBED, *llama.POST_NORMS, *llama.ATTENTION, *llama.MLP, llama.FINAL_NORM, llama.HEAD),
)
