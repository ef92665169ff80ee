"""GGUF files, against llama.cpp and the `gguf` package."""

from dataclasses import replace

import gguf
import pytest
import torch

import functrain as ft
from helpers import CONFIGS, LowRank, assert_same_bits, bundle_of, tokens
from llama_cpp import EXPORTED, UNSUPPORTED, log_probabilities, needs_llama_cpp, run

TYPES = ["q8_0", "q5_0", "q4_0", "iq4_nl", "q6_k", "q5_k", "q4_k", "q3_k", "iq4_xs", "q2_k", "mxfp4"]
WIDE = CONFIGS["llama"] | {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}


def pruned(bundle, by_layer):
    kept = {"mlp.0": 29, "mlp.1": 40 if by_layer else 29}
    kept |= {"residual": 27, "kv_heads.0": 1} | ({} if by_layer else {"kv_heads.1": 1})
    kept |= {"experts.0": 3, "experts.1": 3} if bundle.model.routers else {}
    places = {axis: torch.arange(n) for axis, n in kept.items() if axis.split(".")[0] not in bundle.axes.uncuttable}
    return replace(bundle, params=ft.axes.take(bundle.axes, bundle.params, places))


def quantized(bundle, type, matrices=("blocks.*", "embed")):
    return ft.overlays.add(bundle, ft.quant.BlockQuantizer(type), matrices)


def field(file, name):
    return gguf.GGUFReader(file).fields[name].contents()


def logits(bundle):
    return bundle.model.apply(bundle.params, tokens())


@needs_llama_cpp
@pytest.mark.parametrize("cut", ["dense", "pruned", "by layer"])
@pytest.mark.parametrize("name", EXPORTED)
def test_llama_cpp_computes_what_we_do(name, cut, corpus, tmp_path):
    bundle = bundle_of(EXPORTED[name])
    bundle = bundle if cut == "dense" else pruned(bundle, cut == "by layer")
    ft.save(tmp_path / "m.gguf", bundle)
    theirs, ours = log_probabilities(tmp_path / "m.gguf", bundle, corpus)
    assert (theirs - ours).abs().mean() < 0.003


@pytest.mark.parametrize("cut", ["dense", "by layer"])
@pytest.mark.parametrize("name", EXPORTED)
def test_a_file_loads_as_the_model_that_was_saved(name, cut, tmp_path):
    bundle = bundle_of(EXPORTED[name])
    bundle = bundle if cut == "dense" else pruned(bundle, True)
    ft.save(tmp_path / "m.gguf", bundle, dtype="float32")
    loaded = ft.load(tmp_path / "m.gguf")
    torch.testing.assert_close(logits(loaded), logits(bundle), atol=2e-4, rtol=0)
    assert loaded.tokenizer.encode("a é") == list("a é".encode())
    shapes = ft.load(tmp_path / "m.gguf", weights="meta").params
    assert {k: x.shape for k, x in shapes.items()} == {k: x.shape for k, x in loaded.params.items()}


@pytest.mark.parametrize(("name", "architecture"), [("llama", "deci"), ("qwen2", "deci"), ("qwen3", "openelm")])
def test_widths_that_differ_by_layer_keep_their_size(name, architecture, tmp_path):
    ft.save(file := tmp_path / "m.gguf", pruned(bundle_of(name), True))
    assert field(file, f"{architecture}.feed_forward_length") == [32, 64]
    assert field(file, f"{architecture}.attention.head_count") == [2, 4]


@pytest.mark.parametrize("type", TYPES)
def test_the_gguf_package_dequantizes_exactly_our_weights(type, tmp_path):
    base = bundle_of(WIDE | {"model_type": "qwen2"})  # whose rows stand in our order
    base.params["blocks.0.up.weight"][:3] = 0
    base.params["blocks.0.up.weight"][3:6, 32:] *= 1e-3
    base.params["blocks.0.up.weight"][6].abs_()
    small = quantized(base, type)
    ft.save(tmp_path / "m.gguf", small)
    stored, ours = gguf.GGUFReader(tmp_path / "m.gguf").tensors, ft.quant.rounded(small.model, small.params)
    for theirs, name in {"token_embd": "embed", "blk.0.attn_q": "blocks.0.q", "blk.0.ffn_up": "blocks.0.up"}.items():
        tensor = next(tensor for tensor in stored if tensor.name == f"{theirs}.weight")
        assert tensor.tensor_type.name == type.upper()
        assert torch.equal(torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)), ours[f"{name}.weight"])
    loaded = ft.load(tmp_path / "m.gguf")
    assert_same_bits(ft.quant.rounded(loaded.model, loaded.params), ours)
    ft.save(tmp_path / "again.gguf", loaded)
    assert (tmp_path / "again.gguf").read_bytes() == (tmp_path / "m.gguf").read_bytes()


@needs_llama_cpp
@pytest.mark.parametrize("type", [*(type for type in TYPES if type != "mxfp4"), "q5_1"])
def test_we_read_llama_cpps_own_rounding_and_ours_is_no_worse(type, tmp_path):
    ft.save(tmp_path / "m.gguf", base := bundle_of(WIDE), dtype="float32")
    run("llama-quantize", "--pure", tmp_path / "m.gguf", file := tmp_path / "q.gguf", type, 1)
    loaded, name = ft.load(file), "blocks.0.down.weight"
    tensor = next(tensor for tensor in gguf.GGUFReader(file).tensors if tensor.name == "blk.0.ffn_down.weight")
    theirs = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
    assert torch.equal(ft.quant.rounded(loaded.model, loaded.params)[name], theirs)
    if type in TYPES:
        ours = ft.quant.rounded((small := quantized(base, type)).model, small.params)[name]
        assert (ours - base.params[name]).norm() <= 1.001 * (theirs - base.params[name]).norm()


@needs_llama_cpp
@pytest.mark.parametrize("name", ["llama", "gpt2", "opt", "gpt_neox", "qwen3", "granitemoe"])
def test_llama_cpp_runs_a_quantized_model_that_was_padded_in_whole_blocks(name, corpus, tmp_path):
    base = bundle_of(CONFIGS[name] | dict.fromkeys(("intermediate_size", "n_inner", "ffn_dim"), 64))
    small = quantized(replace(base, params=ft.axes.take(base.axes, base.params, {"mlp.1": torch.arange(32)})), "q5_0")
    ft.save(tmp_path / "m.gguf", small, dtype="float32")
    theirs, ours = log_probabilities(tmp_path / "m.gguf", small, corpus)
    assert (theirs - ours).abs().mean() < 0.02  # it rounds the inputs of each matrix to 8 bits
    torch.testing.assert_close(logits(ft.load(tmp_path / "m.gguf")), logits(small))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (CONFIGS["mistral"], "sliding window of 5"),
        *((CONFIGS[name], cause) for name, cause in UNSUPPORTED.items()),
        (CONFIGS["qwen3_moe"] | {"norm_topk_prob": False}, "norm_topk_prob"),
        (CONFIGS["smollm3"], "no_rope_layers"),
        (CONFIGS["gemma3_text"] | {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        (CONFIGS["llama"] | {"hidden_act": "gelu"}, "activation, gelu"),
        (CONFIGS["gpt_neox"] | {"hidden_act": "relu"}, "activation, relu"),
        (CONFIGS["qwen3"] | {"attention_bias": True}, "attention_bias"),
        (CONFIGS["llama3-untied"] | {"model_type": "qwen3"}, "rope_scaling"),
    ],
)
def test_a_model_that_llama_cpp_would_compute_differently_is_refused(config, cause, tmp_path):
    with pytest.raises(ft.InputError, match=cause):
        ft.save(tmp_path / "m.gguf", bundle_of(config))
    assert not list(tmp_path.iterdir())


def test_what_the_file_cannot_hold_is_refused_by_name(tmp_path):
    base, file = bundle_of("gpt2"), tmp_path / "m.gguf"
    huge = replace(base, params=base.params | {"blocks.1.up.weight": base.params["blocks.1.up.weight"] * 1e8})
    cases = {
        r"blocks.1.up has a weight that is not finite in F16": huge,
        r"blocks.1.up is not finite, or beyond the range of F16": quantized(huge, "q4_0"),
        r"one tensor": quantized(base, "q4_0", ["*.q"]),
        r"rounds the inputs of blocks.0.down": ft.overlays.add(base, ft.quant.Quantizer("int8", "token"), ["*.down"]),
        r"mlp.1 has no units": replace(base, params=ft.axes.take(base.axes, base.params, {"mlp.1": torch.arange(0)})),
        r"no tokenizer": replace(base, tokenizer=None),
    }
    for cause, bundle in cases.items():
        with pytest.raises(ft.InputError, match=cause):
            ft.save(file, bundle)
    assert not list(tmp_path.iterdir())
    ft.save(file, huge, dtype="bfloat16")
    assert ft.load(file).stored_dtype == "bfloat16"


@pytest.mark.parametrize("overlay", [LowRank(), ft.quant.Quantizer("int4", "group", 16)])
def test_another_overlay_is_folded_in(overlay, tmp_path):
    tuned = ft.overlays.add(bundle_of("llama"), overlay)
    ft.save(tmp_path / "m.gguf", tuned, dtype="float32", allow_dequantized=overlay.quantizes)
    torch.testing.assert_close(logits(ft.load(tmp_path / "m.gguf")), logits(tuned))


def test_no_file_is_lost(tmp_path):
    ft.save(file := tmp_path / "m.gguf", bundle_of("llama"))
    (tmp_path / "Modelfile").write_text(edited := (tmp_path / "Modelfile").read_text() + "SYSTEM mine\n")
    ft.save(file, bundle_of("llama"))
    with pytest.raises(ft.InputError, match="exists already"):
        ft.save(file, bundle_of("gpt2"))
    ft.save(tmp_path / "other.gguf", bundle_of("gpt2"))
    assert field(file, "general.architecture") == "llama" and (tmp_path / "Modelfile").read_text() == edited
    assert (tmp_path / "other.Modelfile").read_text() == "FROM ./other.gguf\n"


def test_a_file_that_we_cannot_read_names_the_cause(tmp_path):
    ft.save(file := tmp_path / "m.gguf", bundle_of("llama"))
    whole = file.read_bytes()
    damaged = {
        "not a whole GGUF": [b"", b"<html>", whole[:100], whole[:-100]],
        "architecture 'mamba'": [whole.replace(b"llama", b"mamba")],
        "lacks the tensor blk.1.ffn_up": [whole.replace(b"blk.1.ffn_up", b"blk.1.ffn_no")],
        "lacks a sound value for 'block_count'": [whole.replace(b"block_count", b"block_total")],
        "pre-tokenizer 'gpt-9'": [whole.replace(b"gpt-2", b"gpt-9").replace("ĀĀ ĀĀ".encode(), "āā āā".encode())],
    }
    for cause, contents in damaged.items():
        for content in contents:
            file.write_bytes(content)
            with pytest.raises(ft.InputError, match=cause):
                ft.load(file)
    assert ft.load(file, tokenizer="bytes").tokenizer.size == 256
