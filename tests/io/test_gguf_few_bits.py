"""`q2_k`, the codebook types and `mxfp4`, with their mixtures, against llama.cpp and the `gguf` package."""

import re
from dataclasses import replace

import gguf
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import functrain as ft
from functrain.io._gguf.write import layout_of
from functrain.methods._llama_cpp_types import MIXED_PRECISIONS, llama_cpps_types
from functrain.passes._rounding import round_with_search
from functrain.passes._statistics import Statistics
from functrain.quant import BlockQuantizer
from functrain.quant._packing import packed, unpacked_scales
from helpers import CONFIGS, assert_same_bits, bundle_of, read_json, tokens
from llama_cpp import EXPORTED, log_probabilities, needs_llama_cpp, run
from wrapped_families import FAMILIES, tokenizer

pytestmark = pytest.mark.xdist_group("gguf_few_bits")

CODEBOOKS = ["iq3_s", "iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs"]
TYPES = [*CODEBOOKS, "q2_k", "mxfp4"]
SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "max_position_embeddings": 256}
WIDE = CONFIGS["llama"] | SIZES
ONE_OF_EACH = dict(zip(["q", "o", "k", "v", "gate", "up", "down"], [*TYPES[:-1], "mxfp4-gguf"], strict=True))
"""A model of one block can have a matrix in each type."""
WINDOWS = [ft.losses.token_batch(tokens(8, 65))]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def dequantized(data, type):
    return torch.tensor(gguf.dequantize(data, gguf.GGMLQuantizationType[type.upper()]))


def types_in(file):
    return {x.name: x.tensor_type.name.lower() for x in gguf.GGUFReader(file).tensors if len(x.shape) > 1}


def rounded_params(bundle):
    return ft.quant.rounded(bundle.model, bundle.params)


def searched(type, weight, inputs):
    statistics = Statistics("matrix", gram=True)
    statistics.add(inputs)
    return round_with_search(weight, statistics, BlockQuantizer(type), None)


def output_error(rounded, weight, inputs):
    return float((inputs @ (rounded - weight).T).square().sum() / (inputs @ weight.T).square().sum())


@pytest.fixture(scope="module")
def base():
    return ft.load(WIDE)


@pytest.fixture(scope="module")
def small(base):
    kept = {f"*.{name}": type for name, type in ONE_OF_EACH.items()}
    return ft.quantize(base, WINDOWS, "q8_0", keep_precision=kept)


@pytest.mark.parametrize("type", TYPES)
def test_the_gguf_package_unpacks_our_bytes_to_our_very_weights(type):
    weight = normal(24, 512)
    weight[:2] = 0
    weight[2:4, 32:] *= 1e-3
    weight[4].abs_()
    weight[5, 7] = 70
    weight[6] *= 1e-12
    quantizer = BlockQuantizer(type)
    for values, leaf in [(weight, quantizer.fit(weight)), searched(type, weight, normal(600, 512, seed=1))]:
        ours, data = quantizer.round(values, leaf), packed(quantizer, values, leaf)
        assert torch.equal(dequantized(data.numpy(), type), ours) and not ours[:2].any()
        assert torch.equal(unpacked_scales(quantizer, data), leaf)
        assert data.numel() * 8 == weight.numel() * quantizer.type.bits
        assert torch.equal(quantizer.round(ours, leaf), ours)
    assert torch.equal(ours, values)  # GPTQ's result is on the grid


@pytest.mark.parametrize("type", CODEBOOKS)
def test_a_codebook_gives_the_entry_that_trying_all_of_them_gives(type):
    codebook = BlockQuantizer(type).type.codebook
    in_package = getattr(gguf.quants, type.upper())
    in_package.init_grid()
    entries = torch.tensor(in_package.grid[0, 0]) / codebook.divisor
    x = normal(200, 8) * entries.mean()
    signs = codebook.signs(x)
    assert (signs.prod(1) == 1).all() == (type in ("iq3_xxs", "iq2_xs", "iq2_xxs"))

    def nearest(metric):
        options = entries * signs.view(-1, 1, codebook.size)
        errors = options - x.view(-1, 1, codebook.size)
        return options[range(len(options)), ((errors @ metric) * errors).sum(2).argmin(1)]

    expected = nearest(torch.eye(codebook.size)).view(-1, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(codebook.nearest(x), expected)
    assert torch.equal(torch.vmap(codebook.nearest)(x.view(4, 50, 8)).view(-1, 8), expected)
    root = normal(codebook.size, codebook.size, seed=1)
    by_entry = (x.view(-1, codebook.size), signs.view(-1, codebook.size))
    assert torch.equal(codebook.nearest_under(root @ root.T, *by_entry), nearest(root @ root.T))


@pytest.mark.parametrize("type", TYPES)
def test_gptq_leaves_far_less_error_than_the_nearest_values(type):
    weight, quantizer = normal(32, 256), BlockQuantizer(type)
    inputs = normal(1024, 256, seed=1) @ (torch.eye(256) + 0.1 * normal(256, 256, seed=2))
    nearest = output_error(quantizer.round(weight, quantizer.fit(weight)), weight, inputs)
    assert output_error(searched(type, weight, inputs)[0], weight, inputs) < 0.7 * nearest
    # No code leaves less than 4^-bits of a Gaussian, and these types spend a part of their bits on scales.
    assert 1 < nearest * 4**quantizer.type.bits < (5 if type == "mxfp4" else 3)


@pytest.mark.parametrize("type", [*CODEBOOKS, "q2_k"])
def test_neither_a_huge_weight_nor_a_tiny_one_with_a_huge_input_is_lost(type):
    weight, inputs = normal(32, 256), normal(512, 256, seed=1)
    with_outliers = weight.index_fill(1, torch.tensor([37]), 60.0)
    rounded, _ = searched(type, with_outliers, inputs * torch.ones(256).index_fill(0, torch.tensor([37]), 10))
    assert (rounded[:, 37] - 60).abs().mean() < 3

    weight[:, 100] = 0
    inputs[:, 100] *= 300
    assert output_error(searched(type, weight, inputs)[0], weight, inputs) < 0.5


def test_mxfp4_keeps_weights_that_are_on_its_grid_and_beats_the_packages_rounding():
    weight, quantizer = normal(16, 64), BlockQuantizer("mxfp4")
    theirs = dequantized(gguf.quantize(weight.numpy(), gguf.GGMLQuantizationType.MXFP4), "mxfp4")
    assert torch.equal(quantizer.round(theirs, quantizer.fit(theirs)), theirs)
    assert (quantizer.round(weight, quantizer.fit(weight)) - weight).norm() < (theirs - weight).norm()


def test_a_file_is_read_back_with_its_quantizers(small, tmp_path):
    ft.save(file := tmp_path / "m.gguf", small)
    assert set(types_in(file).values()) == {*TYPES, "q8_0"}
    loaded = ft.load(file)
    assert loaded.model.overlaid(loaded.params) == small.model.overlaid(small.params)
    assert_same_bits(rounded_params(loaded), rounded_params(small))
    shapes = ft.load(file, weights="meta").params
    assert {name: x.shape for name, x in shapes.items()} == {name: x.shape for name, x in loaded.params.items()}
    ft.save(tmp_path / "again.gguf", loaded)
    assert (tmp_path / "again.gguf").read_bytes() == file.read_bytes()


@needs_llama_cpp
def test_llama_cpp_computes_what_we_do_in_each_type(corpus, tmp_path):
    base = bundle_of(WIDE)
    base = replace(base, params={name: x / 3 if x.ndim == 2 else x for name, x in base.params.items()})
    schemes = {f"*.{name}": type for name, type in ONE_OF_EACH.items()} | {"embed": "iq3_xxs"}
    small = ft.passes.run(base, WINDOWS, [ft.passes.quantize(schemes)], progress=False)
    ft.save(file := tmp_path / "m.gguf", small)
    theirs, ours = log_probabilities(file, small, corpus)
    _, unquantized = log_probabilities(file, base, corpus)
    assert (theirs - ours).abs().mean() < min(0.02, 0.1 * (theirs - unquantized).abs().mean())


def test_a_file_is_tuned_on_its_grids_and_compared(small, cli, corpus, tmp_path):
    moved = ft.quant.dithered(small.model, small.params, ft.random.key(0))
    assert_same_bits(ft.quant.rounded(small.model, moved), rounded_params(small))
    assert (moved["blocks.0.k.weight"] != small.params["blocks.0.k.weight"]).float().mean() > 0.9

    ft.save(file := tmp_path / "m.gguf", small)
    settings = "--steps 4 --lr 3e-3 --length 32 --batch-size 4 --no-keep-best"
    cli("finetune --model", file, "--data", corpus, settings, "--out", out := tmp_path / "tuned")
    summary = read_json(out / "summary.json")
    assert summary["eval/loss"] < summary["before"]["eval/loss"] - 0.1
    assert types_in(out / "model.gguf") == types_in(file)
    before, after = rounded_params(small), rounded_params(ft.load(out))
    assert not any(torch.equal(before[f"blocks.0.{x}.weight"], after[f"blocks.0.{x}.weight"]) for x in ONE_OF_EACH)
    assert '"kl"' in cli("compare", file, out, "--length 32 --data", corpus).out


def importance_matrix(file, corpus):
    result = file.with_suffix(".imatrix.gguf")
    run("llama-imatrix", "-m", file, "-f", corpus, "-o", result, "-c", 64, "-b", 64, "--chunks", 2, "-t", 1)
    return result


@needs_llama_cpp
@pytest.mark.slow
def test_we_read_llama_quantizes_files_and_round_no_worse(base, corpus, tmp_path):
    ft.save(source := tmp_path / "m.gguf", base, dtype="float32")
    names = ["attn_q", "attn_output", "attn_k", "attn_v", "ffn_gate", "ffn_up", "ffn_down"]
    flags = [word for name, type in zip(names, TYPES, strict=True) for word in ("--tensor-type", f"{name}={type}")]
    file = tmp_path / "q.gguf"
    run("llama-quantize", "--imatrix", importance_matrix(source, corpus), *flags, source, file, "Q8_0", 1)
    loaded = ft.load(file)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    for name, matrix, type in zip(names, ONE_OF_EACH, TYPES, strict=True):
        quantizer, leaf = BlockQuantizer(type), f"blocks.0.{matrix}.weight"
        assert loaded.model.overlaid(loaded.params)[f"blocks.0.{matrix}"] == (quantizer,)
        theirs, weight = rounded_params(loaded)[leaf], base.params[leaf]
        in_file = dequantized(stored[f"blk.0.{name}.weight"].data, type)
        assert torch.equal(theirs.sort(0).values, in_file.sort(0).values)  # the file reorders the rows of q and k
        assert (quantizer.round(weight, quantizer.fit(weight)) - weight).norm() < (theirs - weight).norm()
    ft.save(tmp_path / "again.gguf", loaded)
    assert_same_bits(rounded_params(ft.load(tmp_path / "again.gguf")), rounded_params(loaded))


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        WIDE | {"tie_word_embeddings": False},
        WIDE | {"hidden_size": 64, "num_key_value_heads": 1},
        WIDE | {"model_type": "mixtral", "num_local_experts": 8, "head_dim": 64, "hidden_size": 96},
        CONFIGS["gpt2"] | {"n_embd": 256, "n_inner": 256, "n_positions": 256},
    ],
)
def test_a_mixture_has_at_most_the_size_of_llama_cpps_and_nearly_all_of_it(config, corpus, tmp_path):
    base = ft.load(config | {"num_hidden_layers": 9, "n_layer": 9})
    ft.save(file := tmp_path / "m.gguf", base)
    matrix, layout = importance_matrix(file, corpus), layout_of(base)
    for format in [name for name in MIXED_PRECISIONS if name.startswith(("IQ", "Q2"))]:
        lines = run("llama-quantize", "--dry-run", "--imatrix", matrix, file, format).stderr
        theirs = dict(re.findall(r"\] +(\S+) +- \[.*-> .* \((\w+)\)", lines))
        types = [theirs.get(entry.name, entry.unquantized_type("f16")).lower() for entry in layout.entries]
        assert list(llama_cpps_types(format, layout, "f16")) == types, format
        saved = sum(x.size(x.unquantized_type("f16")) - x.size(t) for x, t in zip(layout.entries, types, strict=True))
        assert 0.99 < ft.methods.choose_types(base, format).bytes / (file.stat().st_size - saved) <= 1, format


def test_capitals_name_a_mixture_and_lower_case_a_single_type(base):
    def types_of(format):
        return {type for name, type in ft.methods.choose_types(base, format).types.items() if name != "embed"}

    for name in ("q2_k", "iq3_xxs", "iq2_xs"):
        assert types_of(name) == {name} != types_of(name.upper())
    assert types_of("iq2_m") == types_of("IQ2_M") and types_of("IQ4_XS") == {"iq4_xs"}
    assert not types_of("Q3_K_S") & set(TYPES)


def test_a_small_size_is_met_with_codebooks_that_go_where_they_harm_least(base, tmp_path):
    params = base.params | {"blocks.0.o.weight": base.params["blocks.0.o.weight"] * 1e-3}  # attention hardly matters
    limit = ft.methods.choose_types(base, "iq3_xxs").bytes
    small = ft.quantize(replace(base, params=params), WINDOWS, max_size=limit)
    ft.save(file := tmp_path / "m.gguf", small)
    assert 0.97 * limit < file.stat().st_size <= limit
    assert types_in(file)["blk.0.attn_q.weight"] == "iq2_xxs" != types_in(file)["blk.0.ffn_down.weight"]


def test_a_sparse_model_gets_only_types_with_a_zero(base):
    sparse = ft.passes.run(base, WINDOWS, [ft.passes.sparsify("2:4")], progress=False)
    for type in [*CODEBOOKS, "q2_k"]:
        with pytest.raises(ft.InputError, match=f"{type} has no zero. It can take: .*mxfp4-gguf, q3_k, f16"):
            ft.methods.choose_types(sparse, type)
    with pytest.raises(ft.InputError, match="small enough for IQ2_M have no zero"):
        ft.methods.choose_types(sparse, "IQ2_M")
    limit = ft.methods.choose_types(sparse, "q3_k", keep_precision={"embed": "iq2_xxs"}).bytes
    assert set(ft.methods.choose_types(sparse, max_size=limit).types.values()) == {"q3_k", "iq2_xxs"}
    with pytest.raises(ft.InputError, match="smallest GGUF"):
        ft.methods.choose_types(sparse, max_size=limit - 1)
    name = "blocks.0.up.weight"
    assert not rounded_params(ft.quantize(sparse, WINDOWS, "mxfp4-gguf"))[name][~sparse.masks[name]].any()


ODD = {"hidden_size": 224, "intermediate_size": 224, "num_attention_heads": 7, "num_key_value_heads": 1, "head_dim": 32}


@needs_llama_cpp
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gemma3_text", "granitemoe", "phi3"])
def test_widths_are_padded_for_super_blocks_and_the_model_computes_the_same(family, corpus, tmp_path):
    base = bundle_of(EXPORTED[family] | ODD)
    base = replace(base, params={name: x / 3 if x.ndim == 2 else x for name, x in base.params.items()})
    chosen = ft.methods.choose_types(base, "q2_k")
    padded = ft.methods.prepared(base, chosen)
    assert {padded.params[f"{name}.weight"].shape[1] for name in chosen.types} == {256}
    logits = [bundle.model.apply(bundle.params, tokens()) for bundle in (base, padded)]
    torch.testing.assert_close(*logits, atol=1e-3, rtol=0)
    ft.save(file := tmp_path / "m.gguf", padded)
    theirs, ours = log_probabilities(file, base, corpus, chunks=1)
    assert (theirs - ours).abs().mean() < 0.003


def test_a_padded_model_is_stored_in_the_size_that_was_planned(cli, corpus, tmp_path):
    ft.save(source := tmp_path / "source", base := ft.load(WIDE | ODD))
    limit = ft.methods.choose_types(base, "iq2_xs").bytes
    assert limit < ft.methods.choose_types(base, "q4_0", keep_precision={"embed": "q4_0"}).bytes
    command = ["quantize --model", source, "--length 32 --calib-size 8 --eval-windows 2 --data", corpus]
    assert "zeros add 27%" in cli(*command, "--format iq2_xs --dry-run --out", tmp_path / "run").err
    cli(*command, "--max-size", limit, "--out", out := tmp_path / "run")
    assert 0.97 * limit < (out / "model.gguf").stat().st_size <= limit and read_json(out / "summary.json")["kl"] < 0.1


@pytest.mark.parametrize(
    ("config", "format"),
    [
        (CONFIGS["gpt2"] | {"n_embd": 224}, "iq2_xxs"),  # LayerNorm would count the zeros
        (CONFIGS["olmo2"] | ODD, "q2_k"),  # and so would a norm that spans the heads
        (WIDE | ODD, "iq4_xs"),  # the padded file would be larger than one in iq4_nl
    ],
)
def test_a_width_that_padding_cannot_help_is_refused_with_the_types_that_fit(config, format):
    with pytest.raises(ft.InputError, match=f"rows of 224, and {format} needs .* q4_0, mxfp4-gguf, f16"):
        ft.methods.choose_types(ft.load(config), format)


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "format", "type"), [("gpt_oss", "MXFP4_MOE", "mxfp4"), ("granitemoehybrid", "iq2_xxs", "iq2_xxs")]
)
def test_a_wrapped_models_experts_take_these_types(family, format, type, corpus, tmp_path):
    config = FAMILIES[family]
    if type == "iq2_xxs":
        sizes = {"hidden_size": 256, "intermediate_size": 224, "shared_intermediate_size": 256, "mamba_n_heads": 16}
        layers = {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"], "num_local_experts": 2}
        config = config | sizes | layers | {"mamba_d_head": "auto", "num_experts_per_tok": 1}
    tokenizer().save_pretrained(tmp_path / "tokenizer")
    base = ft.load(config, tokenizer=tmp_path / "tokenizer")
    small = ft.quantize(base, WINDOWS, chosen := ft.methods.choose_types(base, format))
    ft.save(file := tmp_path / "m.gguf", small)
    assert file.stat().st_size == chosen.bytes and types_in(file)["blk.0.ffn_down_exps.weight"] == type
    theirs, ours = log_probabilities(file, small, corpus, chunks=1)
    assert (theirs - ours).abs().mean() < 0.02
    assert_same_bits(rounded_params(ft.load(file)), rounded_params(small))


def test_mxfp4_moe_is_refused_without_experts(base):
    with pytest.raises(ft.InputError, match="mxfp4-gguf"):
        ft.methods.choose_types(base, "MXFP4_MOE")


class LargeTensors(TorchDispatchMode):
    """This counts the tensors of at least `entries` that are made, leaving out views."""

    def __init__(self, entries):
        super().__init__()
        self.entries, self.count = entries, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_new = isinstance(result, torch.Tensor) and func._schema.returns[0].alias_info is None
        self.count += is_new and result.numel() >= self.entries and not result.is_meta
        return result


@pytest.mark.parametrize("type", ["q8_0", "iq4_nl"])
def test_a_table_that_is_only_looked_up_is_rounded_without_copies(type, monkeypatch):
    monkeypatch.setattr("functrain.passes._quantize._WEIGHTS_OF_TABLE_AT_ONCE", 1 << 10)
    base = ft.load(CONFIGS["llama"] | {"vocab_size": 2048, "tie_word_embeddings": False})
    table, quantizer = base.params["embed.weight"], BlockQuantizer(type)
    step, expected = ft.passes.quantize({"embed": type}, rounding="nearest"), quantizer.fit(table)
    whole = quantizer.round(table, expected)
    monkeypatch.setattr("functrain.quant._blocks._LARGE_MATRIX", 1 << 10)
    with LargeTensors(table.numel()) as made:
        small = ft.passes.run(base, [], [step], progress=False)
    assert made.count == 0 and torch.equal(small.params["embed.block_step"], expected)
    with LargeTensors(table.numel()) as made:
        assert torch.equal(rounded_params(small)["embed.weight"], whole)
    assert made.count == 1
