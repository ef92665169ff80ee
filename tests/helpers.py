import base64
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import load_file

import functrain as ft

REFERENCE = Path(__file__).parent / "reference"

_SIZES = ft.models.SIZES
_LLAMA = _SIZES["tiny-llama"]
_LLAMA3_ROPE = {
    "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}  # fmt: skip
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
_MULTIPLIERS = {
    "embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.5, "logits_scaling": 2.0,
}  # fmt: skip
CONFIGS = {
    "llama": _LLAMA,
    "llama3-untied": _LLAMA | {"tie_word_embeddings": False, "rope_theta": 50.0, "rope_scaling": _LLAMA3_ROPE},
    "llama-biased": _LLAMA
    | {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "rope_scaling": {"type": "linear", "factor": 2.0}},
    "mistral": _LLAMA | {"model_type": "mistral", "sliding_window": 5},
    "gpt2": _SIZES["tiny-gpt2"],
    "gpt2-untied": _SIZES["tiny-gpt2"] | {"tie_word_embeddings": False, "activation_function": "relu"},
    "qwen2": _SIZES["tiny-qwen2"],
    "qwen3": _SIZES["tiny-qwen3"],
    "opt": _SIZES["tiny-opt"],
    "gpt_neox": _SIZES["tiny-neox"],
    "neox-in-sequence": _SIZES["tiny-neox"] | {"use_parallel_residual": False, "attention_bias": False},
    "qwen2-yarn": _SIZES["tiny-qwen2"] | {"rope_scaling": _YARN},
    "llama-yarn": _LLAMA | {
        "rope_scaling": _YARN | {"beta_fast": 2, "beta_slow": 0.5, "truncate": False, "mscale": 2, "mscale_all_dim": 1},
    },
    "gemma3_text": _SIZES["tiny-gemma3"] | {
        "head_dim": 16, "query_pre_attn_scalar": 11, "sliding_window": 5, "rope_theta": 500.0,
        "rope_local_base_freq": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0},
    },
    "phi3": _SIZES["tiny-phi3"] | {"tie_word_embeddings": False, "sliding_window": 7},
    "phi3-long": _SIZES["tiny-phi3"] | {
        "partial_rotary_factor": 0.75, "original_max_position_embeddings": 32,
        "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [1.5, 3.0, 6.0]},
    },
    "olmo2": _SIZES["tiny-olmo2"] | {"tie_word_embeddings": False},
    "smollm3": _SIZES["tiny-smollm3"] | {"no_rope_layer_interval": 2, "rope_theta": 500.0},
    "granite": _SIZES["tiny-granite"] | _MULTIPLIERS | {"attention_bias": True, "mlp_bias": True},
    "granitemoehybrid": _SIZES["tiny-granite4"] | _MULTIPLIERS | {"intermediate_size": 24, "mamba_d_head": 16},
    "granite4-nope": _SIZES["tiny-granite4"] | {"position_embedding_type": None, "attention_bias": True},
    "mixtral": _SIZES["tiny-mixtral"] | {"sliding_window": 7, "tie_word_embeddings": False},
    "qwen3_moe": _SIZES["tiny-qwen3-moe"] | {"head_dim": 16},
    "qwen3_moe-mixed": _SIZES["tiny-qwen3-moe"] | {
        "mlp_only_layers": [0], "intermediate_size": 64, "norm_topk_prob": False,
    },
    "granitemoe": _SIZES["tiny-granitemoe"] | _MULTIPLIERS | {"num_local_experts": 5, "num_experts_per_tok": 3},
}  # fmt: skip
"""The configs that transformers has a class for."""
OWN_CONFIGS = {"connectome_gpt": _SIZES["tiny-connectome"]}
MIXTURES = ["mixtral", "qwen3_moe", "granitemoe"]
FAMILIES = [
    "llama", "mistral", "qwen2", "qwen3", "gpt2", "opt", "gpt_neox", "connectome_gpt", "gemma3_text", "phi3", "olmo2",
    "smollm3", "granite", "granitemoehybrid", *MIXTURES,
]  # fmt: skip


@dataclass(frozen=True)
class LowRank(ft.overlays.Overlay):
    rank: int = 2
    axes = {"a": "rank in", "b": "out rank"}  # noqa: RUF012

    def init(self, weight, key):
        a, b = (ft.random.normal(ft.random.fold_in(key, dim), (n, self.rank)) for dim, n in enumerate(weight.T.shape))
        return {"a": a.T.contiguous().to(weight.dtype), "b": b.to(weight.dtype) / 20}

    def weight(self, weight, own):
        return weight + own["b"] @ own["a"]


def bundle_of(config, dtype=torch.float32, **settings):
    """Weights far from their start, so that gains, biases and attention all matter."""
    bundle = ft.load((CONFIGS | OWN_CONFIGS)[config] if isinstance(config, str) else config)
    generator = torch.Generator().manual_seed(1)
    params = {k: (v + 0.15 * torch.randn(v.shape, generator=generator)).to(dtype) for k, v in bundle.params.items()}
    return replace(bundle, params=params, model=replace(bundle.model, **settings))


def tokens(rows=4, length=13, seed=0, vocab=256):
    return torch.randint(vocab, (rows, length), generator=torch.Generator().manual_seed(seed))


def batch(seed=0, rows=4, length=12):
    return ft.losses.token_batch(tokens(rows, length + 1, seed))


def reference_batches():
    return [ft.losses.token_batch(rows) for rows in load_file(REFERENCE / "batches.safetensors")["batches"]]


def stock(folder, **settings):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **settings)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


def copy(tree):
    return ft.tree.map(torch.clone, tree)


def assert_close(found, expected, tolerance=1e-9):
    found, expected = ft.tree.named(found), ft.tree.named(expected)
    torch.testing.assert_close(
        found, expected, rtol=tolerance, atol=tolerance, equal_nan=True, check_dtype=not tolerance
    )


def assert_same_bits(found, expected):
    assert_close(found, expected, 0)


def rows_of(run):
    def not_strict(word):
        raise AssertionError(f"{word} is not strict JSON")

    return [json.loads(line, parse_constant=not_strict) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def untimed(rows):
    return [
        {name: value for name, value in row.items() if not re.search("second|mfu|joules|memory", name)} for row in rows
    ]


def snapshot(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def quadratic(hessian):
    return lambda x, batch, key: (x @ hessian @ x / 2, 1)


def read_json(file):
    return json.loads(Path(file).read_text())


def plots_of(page):
    found = re.findall(r'<figcaption>(.*?)</figcaption><img [^>]*base64,([^"]*)"', page.read_text())
    return {title: base64.b64decode(svg).decode() for title, svg in found}


def plan_of(out):
    """A dry run's table as rows, and its options."""
    table, options = out.split("\n\n")
    head, *rows = (re.split(r"\s{2,}", line.replace(",", "")) for line in table.splitlines())
    return [dict(zip(head, row, strict=True)) for row in rows], json.loads(options)
