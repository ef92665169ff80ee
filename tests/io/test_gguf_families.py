"""GGUF files of the families that have a table, against llama.cpp and its converter."""

import json
import logging
from dataclasses import replace

import gguf
import numpy
import pytest
import torch

import functrain as ft
from functrain.prune import Goal, Widths
from functrain.quant._blocks import ReorderedBlockQuantizer
from helpers import CONFIGS
from llama_cpp import answer_of_server, converted, log_probabilities, needs_converter, needs_llama_cpp, run
from wrapped_families import FAMILIES, VOCAB, published, stock, tokenizer

pytestmark = pytest.mark.xdist_group("gguf_families")


def text_of(family, **changes):
    config = FAMILIES[family]
    model_type = {"model_type": f"{family}_text"} if "text_config" in config else {}
    return model_type | config.get("text_config", config) | changes


VARIANTS = FAMILIES | {
    "qwen3_5-text": text_of("qwen3_5", linear_num_value_heads=2),
    "gemma4-experts": text_of(
        "gemma4",
        enable_moe_block=True,
        num_experts=4,
        top_k_experts=2,
        moe_intermediate_size=32,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        num_kv_shared_layers=0,
        use_double_wide_mlp=False,
        hidden_size_per_layer_input=0,
    ),
    "gpt_oss-truncated": text_of(
        "gpt_oss", rope_parameters=FAMILIES["gpt_oss"]["rope_parameters"] | {"truncate": True}
    ),
    "granite-no-experts": text_of(
        "granitemoehybrid", num_local_experts=0, num_experts_per_tok=0, intermediate_size=96, mamba_n_groups=2
    ),
    "granite-no-mamba": text_of("granitemoehybrid", layer_types=["attention"] * 4, position_embedding_type="rope"),
}
WIDE = {"hidden_size": 256, "intermediate_size": 256}
"""K types need these widths. A super-block of this Qwen3.5's `out_proj` spans several of the heads that move."""
WIDE_QWEN = text_of("qwen3_5", **WIDE, linear_key_head_dim=64, linear_value_head_dim=64)
TOKENS = torch.randint(256, (8, 32), generator=torch.Generator().manual_seed(0))
WINDOWS = [ft.losses.token_batch(TOKENS)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    for name, config in VARIANTS.items():
        file = published(config, root / name) / "config.json"
        # transformers saves some settings under newer names than the makers, and the converter, use.
        saved = json.loads(file.read_text())
        given = config.get("text_config", config)
        names = given.keys() & {"layer_types", "global_head_dim", "num_global_key_value_heads"}
        saved.get("text_config", saved).update({name: given[name] for name in names})
        file.write_text(json.dumps(saved))
    return {name: root / name for name in VARIANTS}


@pytest.fixture(scope="module")
def converters_files(folders):
    return dict(zip(folders, converted(*folders.values()), strict=True))


def logits(bundle):
    return bundle.model.apply(bundle.params, TOKENS[:2])


def tensors_in(file):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}


def settings_in(file):
    fields = {key: field.contents() for key, field in gguf.GGUFReader(file).fields.items()}
    return {key: value for key, value in fields.items() if key.startswith(fields["general.architecture"] + ".")}


def error_in_llama_cpp(file, bundle, corpus):
    theirs, ours = log_probabilities(file, bundle, corpus, chunks=2)
    return (theirs - ours).abs().mean()


@needs_converter
@pytest.mark.parametrize("name", VARIANTS)
def test_the_f16_file_has_the_converters_tensors_and_settings(name, folders, converters_files, tmp_path):
    ft.save(tmp_path / "m.gguf", ft.load(folders[name]))
    ours, theirs = tensors_in(tmp_path / "m.gguf"), tensors_in(converters_files[name])
    assert ours.keys() == theirs.keys()
    for key, tensor in theirs.items():
        values = ours[key].data
        if key == "token_embd.weight" and name.startswith("gemma4"):  # The converter drops this one's spare rows.
            values = values[: len(tensor.data)]
        assert (ours[key].tensor_type, values.shape) == (tensor.tensor_type, tensor.data.shape), key
        numpy.testing.assert_allclose(values, tensor.data, rtol=1e-6, err_msg=key)

    settings = settings_in(tmp_path / "m.gguf")
    for key, value in settings_in(converters_files[name]).items():
        is_unlimited = key == "granitehybrid.context_length"  # The converter writes 2 ** 20 if there is no RoPE.
        is_unused = key == "qwen35moe.feed_forward_length"
        assert is_unlimited or is_unused or settings.get(key) == value, key


@needs_llama_cpp
@pytest.mark.parametrize("name", VARIANTS)
def test_llama_cpp_computes_what_transformers_does_and_the_file_loads_again(name, folders, corpus, tmp_path):
    bundle = ft.load(folders[name])
    ft.save(tmp_path / "m.gguf", bundle, dtype="float32")
    # llama.cpp rounds the ends of YaRN's ramp, and gpt-oss does not.
    assert error_in_llama_cpp(tmp_path / "m.gguf", bundle, corpus) < (0.02 if name == "gpt_oss" else 0.003)

    loaded = ft.load(tmp_path / "m.gguf")
    expected = stock(folders[name])(TOKENS[:2]).logits
    torch.testing.assert_close(logits(loaded), expected, atol=1e-4, rtol=1e-4)
    assert loaded.tokenizer.encode("the<|im_end|>") == bundle.tokenizer.encode("the<|im_end|>")
    ft.save(tmp_path / "folder", loaded)
    torch.testing.assert_close(stock(tmp_path / "folder")(TOKENS[:2]).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("name", FAMILIES)
def test_a_quantized_file_has_its_size_and_computes_what_was_in_memory(name, folders, corpus, tmp_path):
    bundle = ft.load(folders[name])
    bundle = replace(bundle, stored_dtype="float32")
    chosen = ft.methods.choose_types(bundle, "q4_0", dtype="float32")
    small = ft.quantize(bundle, WINDOWS, chosen)
    ft.save(file := tmp_path / "m.gguf", small, dtype="float32")
    assert file.stat().st_size == chosen.bytes
    large = [tensor for tensor in tensors_in(file).values() if tensor.n_elements >= 64 * VOCAB]
    assert {tensor.tensor_type.name for tensor in large} <= {"Q4_0", "Q8_0"}
    assert error_in_llama_cpp(file, small, corpus) < 0.03  # It rounds the inputs of each matrix to 8 bits.

    loaded = ft.load(file)
    torch.testing.assert_close(logits(loaded), logits(small), atol=1e-4, rtol=1e-4)
    ft.save(tmp_path / "again.gguf", loaded, dtype="float32")
    for key, tensor in tensors_in(tmp_path / "again.gguf").items():
        if tensor.tensor_type.name != "F32":
            assert numpy.array_equal(tensor.data, tensors_in(file)[key].data), key

    messages = [{"role": "user", "content": "Hello"}]
    answer = answer_of_server(file, messages, max_tokens=4, grammar="root ::= [a-z]{40}")
    assert answer["usage"]["prompt_tokens"] == len(ft.models._bundle.chat_prompt(bundle, messages))
    assert answer["choices"][0]["message"]["content"].isalpha()


@pytest.fixture(scope="module")
def wide_qwen(tmp_path_factory):
    return ft.load(published(WIDE_QWEN, tmp_path_factory.mktemp("wide")))


@pytest.mark.slow
@needs_llama_cpp
def test_reordered_columns_are_rounded_once_with_gptq_in_the_files_order(wide_qwen, corpus, tmp_path):
    name = "blocks.0.linear_attn.out_proj"
    chosen = ft.methods.choose_types(wide_qwen, keep_precision={name: "q3_k", "*": "f32"})
    quantizer = ft.methods.prepared(wide_qwen, chosen).model.overlays.of(name)[0]
    assert isinstance(quantizer, ReorderedBlockQuantizer)

    def error(bundle):
        return (logits(bundle) - logits(wide_qwen)).square().mean()

    small = ft.quantize(wide_qwen, WINDOWS, chosen, folder=tmp_path / "blocks")
    nearest = ft.passes.run(wide_qwen, WINDOWS, ft.passes.quantize({name: quantizer}, rounding="nearest"))
    in_models_order = ft.passes.run(wide_qwen, WINDOWS, ft.passes.quantize({name: "q3_k"}))
    assert error(small) < 0.7 * error(nearest) and error(small) < 1.2 * error(in_models_order)
    with pytest.raises(ft.InputError, match=r"columns of blocks\.0\.linear_attn\.out_proj in another order"):
        ft.save(tmp_path / "wrong.gguf", in_models_order)

    ft.save(tmp_path / "m.gguf", ft.quantize(wide_qwen, WINDOWS, chosen, folder=tmp_path / "blocks"))  # It resumes.
    stored = tensors_in(tmp_path / "m.gguf")["blk.0.ssm_out.weight"]
    in_file = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
    assert torch.equal(in_file.view(256, 2, 2, 64).transpose(1, 2).flatten(1), small.params[f"{name}.weight"])
    assert error_in_llama_cpp(tmp_path / "m.gguf", small, corpus) < 0.02


@needs_llama_cpp
@pytest.mark.parametrize("name", FAMILIES)
def test_a_mixed_precision_takes_no_more_bytes_than_llama_quantizes(name, tmp_path):
    config = text_of(name)
    sizes = {"moe_intermediate_size": 256, "shared_intermediate_size": 256, "mamba_n_heads": 16, "head_dim": 64} | WIDE
    config = config | {key: size for key, size in sizes.items() if key in config}
    tokenizer().save_pretrained(tmp_path / "tokenizer")
    bundle = ft.load(config, tokenizer=tmp_path / "tokenizer")
    ft.save(tmp_path / "f16.gguf", bundle)
    description = len(gguf.GGUFReader(tmp_path / "f16.gguf").fields["functrain.config"].contents())
    for format in ("Q4_K_M", "Q3_K_M"):
        run("llama-quantize", tmp_path / "f16.gguf", tmp_path / "theirs.gguf", format, 1)
        theirs = (tmp_path / "theirs.gguf").stat().st_size - description  # The converter's file has no config.
        assert 0.99 * theirs < ft.methods.choose_types(bundle, format).bytes <= theirs, format
    assert ft.load(tmp_path / "theirs.gguf", weights="meta").params.keys() >= bundle.params.keys()


@pytest.mark.slow
def test_the_commands_meet_a_size_keep_zeros_and_go_on_from_the_file(cli, folders, corpus, tmp_path):
    sparse = ft.passes.run(ft.load(folders["qwen3_5"]), WINDOWS, ft.passes.sparsify("2:4"))
    ft.save(tmp_path / "sparse", sparse)
    data = f"--data {corpus} --length 32"
    cli(f"quantize --model {tmp_path}/sparse {data} --calib-size 8 --max-size 170KB --out {tmp_path}/small")
    assert 160_000 < (tmp_path / "small/model.gguf").stat().st_size <= 170_000
    cli(f"finetune --model {tmp_path}/small {data} --steps 2 --batch-size 2 --out {tmp_path}/tuned")

    tuned = ft.load(tmp_path / "tuned/model.gguf")
    assert tuned.model.overlaid(tuned.params).keys() == set(tuned.model.overlayable)
    for leaf, mask in sparse.masks.items():
        assert not tuned.params[leaf][~mask].any() and leaf in tuned.masks


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4", "granitemoehybrid"])
def test_measured_types_fill_a_size_with_every_table_and_expert_quantized(name, folders, tmp_path):
    bundle = ft.load(folders[name])
    limit = ft.methods.choose_types(bundle, "q5_0").bytes
    small = ft.quantize(bundle, WINDOWS, max_size=limit)
    ft.save(tmp_path / "m.gguf", small)
    assert 0.97 * limit < (tmp_path / "m.gguf").stat().st_size <= limit
    assert small.model.overlaid(small.params).keys() == set(small.model.overlayable)


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("name", FAMILIES)
def test_a_model_cut_to_odd_widths_is_padded_and_quantized(name, folders, corpus, tmp_path):
    bundle = ft.load(folders[name])
    experts = 3 if bundle.model.routed else None
    layers = 3 if name in ("lfm2", "granitemoehybrid", "ministral3") else None
    goal = Goal(Widths.of(bundle.axes, bundle.params)._replace(mlp=27), experts=experts, layers=layers)
    cut = ft.prune.shrink(bundle, WINDOWS, goal, repair=False)
    cut = ft.passes.run(cut, WINDOWS, ft.passes.sparsify(0.3))
    ft.save(tmp_path / "m.gguf", cut, dtype="float32")
    assert error_in_llama_cpp(tmp_path / "m.gguf", cut, corpus) < (0.02 if name == "gpt_oss" else 0.003)

    small = ft.quantize(cut, WINDOWS, ft.methods.choose_types(cut, "q8_0", dtype="float32"))
    ft.save(tmp_path / "small.gguf", small, dtype="float32")
    torch.testing.assert_close(logits(ft.load(tmp_path / "small.gguf")), logits(small), atol=1e-4, rtol=1e-4)


def test_a_paged_model_gives_the_same_file(folders, tmp_path):
    for paged in (False, True):
        small = ft.quantize(ft.load(folders["gemma4"], paged=paged), WINDOWS, "q8_0")
        ft.save(tmp_path / f"{paged}.gguf", small)
    assert (tmp_path / "True.gguf").read_bytes() == (tmp_path / "False.gguf").read_bytes()


@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt_neox", "gemma3_text", "granitemoe", "opt"])
def test_a_wrapped_model_that_the_decoder_computes_gets_the_decoders_tensors(name, tmp_path):
    bundle = ft.load(CONFIGS[name], tokenizer="bytes")
    bundle = replace(bundle, params={key: leaf + 0.1 * torch.randn_like(leaf) for key, leaf in bundle.params.items()})
    ft.save(tmp_path / "folder", bundle)
    ft.save(tmp_path / "m.gguf", ft.load(tmp_path / "folder", wrap=True), dtype="float32")
    torch.testing.assert_close(logits(ft.load(tmp_path / "m.gguf")), logits(bundle), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (text_of("lfm2", model_type="lfm2_moe", num_experts=2, num_experts_per_tok=1), "--gguf-like.*w4a16"),
        (text_of("lfm2", conv_bias=True), r"no place for this model's blocks\.0\.conv\.conv\.bias"),
        (text_of("qwen3_5", layer_types=["linear_attention", "full_attention"] + ["full_attention"] * 2), "repeat"),
        (text_of("gpt_oss", swiglu_limit=3.0), "swiglu_limit"),
        (text_of("ministral3", sliding_window=8), "sliding window"),
    ],
)
def test_what_llama_cpp_cannot_compute_is_refused_before_any_work(config, cause):
    with pytest.raises(ft.InputError, match=cause):
        ft.methods.choose_types(ft.load(config, weights="meta"), "q4_0")


@needs_converter
def test_a_converters_file_is_refused_with_what_to_do(converters_files):
    with pytest.raises(ft.InputError, match=r"'qwen35'.*Name the original model"):
        ft.load(converters_files["qwen3_5"])


def test_saving_says_once_that_the_tower_stays_behind(folders, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "functrain"):
        ft.save(tmp_path / "m.gguf", ft.load(folders["ministral3"]))
    assert caplog.text.count("reads text alone") == 1
