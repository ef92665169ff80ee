"""`--gguf-like`, against llama.cpp's converter and programs."""

import json
import shutil
from dataclasses import replace

import gguf
import numpy
import pytest
import torch

import functrain as ft
from helpers import assert_same_bits, read_json
from llama_cpp import converted, log_probabilities, needs_converter, needs_llama_cpp, run
from wrapped_families import FAMILIES, VOCAB, published, stock

pytestmark = needs_converter

SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 257,
    "eos_token_id": 259,
    "pad_token_id": 257,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
LLAMA_3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CONFIGS = {
    # These have LayerNorm and biases, norms stored plus 1, and experts whose gate and up are split.
    "starcoder2": {},
    "gemma2": {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 128},
    "qwen2_moe": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 96},
    # The converter reorders half of each head's rows and biases.
    "glm4": {"head_dim": 16},
    # It splits one matrix by heads, and transposes one of the parts.
    "deepseek_v3": EXPERTS
    | {"n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "num_key_value_heads": 4}
    | {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16},
    # It reorders columns, convolutions and decay rates.
    "qwen3_5": FAMILIES["qwen3_5"],
    # It multiplies rows by the config's multipliers.
    "falcon_h1": {"head_dim": 16, "mamba_d_ssm": 128, "mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16}
    | {"mamba_chunk_size": 16, "key_multiplier": 0.39, "attention_out_multiplier": 0.9375, "ssm_in_multiplier": 1.25}
    | {"embedding_multiplier": 5.5, "mlp_multipliers": [0.88, 0.5], "ssm_multipliers": [0.35, 0.25, 0.35, 0.5, 0.7]},
    # The decoder computes this one, and its file has factors for RoPE.
    "llama": {
        "attention_bias": True,
        "max_position_embeddings": 16384,
        "rope_scaling": LLAMA_3_ROPE | {"original_max_position_embeddings": 8192},
        "rope_theta": 1e4,
    },
}
QUANTIZED = ("starcoder2", "gemma2", "qwen2_moe")
SHORT = "--length 32 --eval-windows 2"


def changed_copy(source, folder, change):
    """Write a copy of a model, in which `change(name, tensor)` has altered each parameter in place."""
    module = stock(source)
    torch.manual_seed(1)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            change(name, parameter)
    shutil.copytree(source, folder)
    module.save_pretrained(folder)
    shutil.copy(source / "config.json", folder)


def tune(name, parameter):
    parameter += 0.1 * parameter.std().nan_to_num(0.05) * torch.randn_like(parameter)


def make_featureless(name, parameter):
    """Norms and biases get their fresh values, a head and an expert die, and some rows become twins."""
    if parameter.ndim == 1:
        parameter.fill_(1.0 if "norm.weight" in name else 0.0)
    elif "q_proj" in name or "gate_up_proj" in name:
        parameter[: len(parameter) // 4] = 0
        parameter[-1] = parameter[-2]
    elif "embed" in name:
        parameter[260:] = 0
        parameter[10:20] = parameter[10]


def tune_from_featureless(name, parameter):
    parameter += 0.005 * torch.randn_like(parameter)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A folder with each model as NAME, and the converter's file of it as NAME.gguf."""
    root = tmp_path_factory.mktemp("like")
    for family, config in CONFIGS.items():
        config = config if "model_type" in config else SIZES | config | {"model_type": family}
        published(config, root / family, torch.bfloat16 if family == "gemma2" else torch.float32)
        if family == "llama":  # The converter reads these as earlier releases of transformers wrote them.
            (root / family / "config.json").write_text(json.dumps(config | {"architectures": ["LlamaForCausalLM"]}))
        if family != "qwen3_5":
            changed_copy(root / family, root / f"{family}-tuned", tune)
    for family in ("llama", "qwen2_moe"):
        changed_copy(root / family, root / f"{family}-featureless", make_featureless)
        changed_copy(root / f"{family}-featureless", root / f"{family}-featureless-tuned", tune_from_featureless)
    # GLM's folders have one more block than their config says, which predicts a further token.
    glm = SIZES | EXPERTS | {"model_type": "glm4_moe", "head_dim": 16, "n_routed_experts": 4, "num_hidden_layers": 3}
    config_file = published(glm, root / "glm4_moe") / "config.json"
    config_file.write_text(json.dumps(read_json(config_file) | {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}))
    converted(*sorted(root.iterdir()))
    return root


def contents(file):
    reader = gguf.GGUFReader(file)
    tensors = {tensor.name: torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)) for tensor in reader.tensors}
    return {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}, tensors


def assert_same_tensors(file, expected_file):
    tensors, expected = contents(file)[1], contents(expected_file)[1]
    torch.testing.assert_close(tensors, expected, rtol=1e-3, atol=1e-7)  # Factors may be rounded in another order.


def exported(bundle, like, file, **settings):
    ft.save(file, ft.io.gguf_like(bundle, like, **settings), dtype="float16")
    return file


def edited(bundle, leaf, change):
    return replace(bundle, params=bundle.params | {leaf: change(bundle.params[leaf])})


@pytest.mark.parametrize("name", [*CONFIGS, "glm4_moe", "llama-featureless", "qwen2_moe-featureless"])
def test_a_model_gets_the_converters_file_and_loads_from_it(models, tmp_path, name):
    bundle = ft.load(models / name)
    file = exported(bundle, models / f"{name}.gguf", tmp_path / "m.gguf")
    assert_same_tensors(file, models / f"{name}.gguf")
    fields = contents(file)[0]
    assert {key: fields[key] for key in fields if "functrain" not in key} == contents(models / f"{name}.gguf")[0]
    torch.testing.assert_close(ft.load(file).params, bundle.params, rtol=2e-3, atol=1e-6)


@pytest.mark.parametrize(
    "name",
    [*(name for name in CONFIGS if name not in ("qwen3_5", "falcon_h1")), "llama-featureless", "qwen2_moe-featureless"],
)
def test_a_tuned_model_gets_its_own_values_from_the_file_of_its_base(models, tmp_path, name):
    file = exported(ft.load(models / f"{name}-tuned"), models / f"{name}.gguf", tmp_path / "m.gguf")
    assert_same_tensors(file, models / f"{name}-tuned.gguf")


@needs_llama_cpp
@pytest.mark.parametrize("type", ["BF16", "F32"])
def test_the_file_may_be_in_any_float_type(models, tmp_path, type):
    run("llama-quantize", "--pure", models / "qwen2_moe.gguf", tmp_path / "like.gguf", type, 1)
    bundle = ft.io.gguf_like(ft.load(models / "qwen2_moe-tuned"), tmp_path / "like.gguf")
    assert ft.methods.choose_types(bundle, "q4_0").types.keys() == set(bundle.model.overlayable)
    ft.save(tmp_path / "m.gguf", bundle, dtype="float32")
    run("llama-quantize", "--pure", models / "qwen2_moe-tuned.gguf", tmp_path / "expected.gguf", "F32", 1)
    assert_same_tensors(tmp_path / "m.gguf", tmp_path / "expected.gguf")


def test_multipliers_are_learnt_only_from_the_weights_that_the_file_was_made_from(models, tmp_path):
    tuned, like = ft.load(models / "falcon_h1-tuned"), models / "falcon_h1.gguf"
    with pytest.raises(ft.InputError, match="which of the config's multipliers"):
        ft.io.gguf_like(tuned, like)
    bases = [ft.load(models / "gemma2"), ft.load(models / "falcon_h1")]
    assert_same_tensors(exported(tuned, like, tmp_path / "m.gguf", bases=bases), models / "falcon_h1-tuned.gguf")


def test_the_base_that_the_card_names_is_taken_from_the_cache(models, tmp_path, monkeypatch):
    repository = tmp_path / "cache" / "models--maker--base"
    shutil.copytree(models / "falcon_h1", repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    tuned = replace(ft.load(models / "falcon_h1-tuned"), files={"README.md": b"---\nbase_model: maker/base\n---\n"})
    assert_same_tensors(
        exported(tuned, models / "falcon_h1.gguf", tmp_path / "m.gguf"), models / "falcon_h1-tuned.gguf"
    )


@pytest.mark.parametrize("dimension", [0, 1])
def test_a_few_lines_that_the_converter_has_moved_do_not_pass_for_training(models, tmp_path, dimension):
    leaf, order = "blocks.0.mlp.c_fc.weight", torch.arange((128, 64)[dimension])
    order[[3, 40]] = order[[40, 3]]
    swapped = edited(ft.load(models / "starcoder2-tuned"), leaf, lambda weight: weight.index_select(dimension, order))
    if dimension == 0:
        swapped = edited(swapped, "blocks.0.mlp.c_fc.bias", lambda bias: bias[order])
    file = exported(swapped, models / "starcoder2.gguf", tmp_path / "m.gguf")
    assert_same_tensors(file, models / "starcoder2-tuned.gguf")


def kl(reference, log_probabilities):
    return float((reference.exp() * (reference - log_probabilities)).sum(1).mean())


@needs_llama_cpp
@pytest.mark.parametrize("family", QUANTIZED)
def test_llama_cpp_runs_the_quantized_model_as_we_do_and_it_beats_llama_quantize(cli, corpus, models, tmp_path, family):
    like, ours, theirs = models / f"{family}.gguf", tmp_path / "run" / "model.gguf", tmp_path / "theirs.gguf"
    flags = ("--format q4_0 --calib-size 32", SHORT, "--data", corpus, "--out", tmp_path / "run")
    cli("quantize --model", models / family, "--gguf-like", like, *flags)
    held_out = tmp_path / "held_out.txt"
    held_out.write_text(
        "".join(f"def f{a}_{a % 7}():\n    return {a} + {a % 7} == {a + a % 7}\n" for a in range(20, 40))
    )
    in_llama_cpp, here = log_probabilities(ours, ft.load(ours), held_out)
    run("llama-quantize", like, theirs, "Q4_0", 1)
    in_theirs, original = log_probabilities(theirs, ft.load(models / family), held_out)

    print(family, kl(here, in_llama_cpp), kl(original, in_llama_cpp), kl(original, in_theirs))
    assert kl(here, in_llama_cpp) < 0.1 * kl(original, in_llama_cpp)  # llama.cpp also rounds the activations.
    assert kl(original, in_llama_cpp) < 0.7 * kl(original, in_theirs)
    types = [[tensor.tensor_type for tensor in gguf.GGUFReader(file).tensors] for file in (ours, theirs)]
    assert sorted(types[0]) == sorted(types[1])
    assert contents(ours)[0]["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q4_0


def test_a_stopped_run_resumes_with_the_same_file_alone(cli, refused, corpus, models, tmp_path):
    arguments = ("quantize --model", models / "gemma2", "--calib-size 4", SHORT, "--data", corpus)
    like = ("--gguf-like", models / "gemma2.gguf")
    planned = cli(*arguments, *like, "--dry-run --out", tmp_path / "whole").out
    cli(*arguments, *like, "--out", tmp_path / "whole")
    assert f"{read_json(tmp_path / 'whole' / 'summary.json')['bytes']:,}" in planned

    cli(*arguments, *like, "--stop-at 1 --out", tmp_path / "broken")
    other = refused(*arguments, "--gguf-like", models / "gemma2-tuned.gguf", "--out", tmp_path / "broken")
    assert "the file of --gguf-like changed" in other
    shutil.copy(models / "gemma2.gguf", tmp_path / "moved.gguf")
    cli(*arguments, "--gguf-like", tmp_path / "moved.gguf", "--out", tmp_path / "broken")
    assert (tmp_path / "broken" / "model.gguf").read_bytes() == (tmp_path / "whole" / "model.gguf").read_bytes()


@needs_llama_cpp
@pytest.mark.parametrize(
    ("name", "flags", "needs_base"),
    [("qwen2_moe-featureless", "--lora-rank 2 --lr 3e-3", False), ("starcoder2", "--lr 5e-2", True)],
)
def test_a_run_is_exported_like_the_file_of_its_base(cli, corpus, models, tmp_path, name, flags, needs_base):
    like, out = models / f"{name}.gguf", tmp_path / "run"
    cli("finetune --model", models / name, "--data", corpus, "--steps 6 --batch-size 4", SHORT, flags, "--out", out)
    if needs_base:
        with pytest.raises(ft.InputError, match="lacks the matrix"):
            ft.io.gguf_like(ft.load(out), like)
    cli("export", out, "--gguf-like", like, "--out", tmp_path / "m.gguf")
    in_llama_cpp, here = log_probabilities(tmp_path / "m.gguf", ft.load(out), corpus)
    _, before = log_probabilities(tmp_path / "m.gguf", ft.load(models / name), corpus)
    assert kl(here, in_llama_cpp) < 0.01 * kl(here, before)


def test_an_adapter_is_folded_in(models, tmp_path):
    bundle = ft.load(models / "glm4")
    adapted = ft.overlays.lora(bundle, 2)
    adapter = {
        name: 0.05 * torch.randn_like(leaf) for name, leaf in adapted.params.items() if name not in bundle.params
    }
    adapted = replace(adapted, params=adapted.params | adapter)
    file = exported(adapted, models / "glm4.gguf", tmp_path / "m.gguf")
    torch.testing.assert_close(ft.load(file).params, ft.overlays.fold(adapted).params, rtol=2e-3, atol=1e-6)


def test_the_file_gets_the_models_chat_template_and_stop_tokens(models, tmp_path):
    template = "{% for message in messages %}<|im_start|>{{ message.content }}<|endoftext|>{% endfor %}"
    (tmp_path / "chat.jinja").write_text(template)
    bundle = ft.load(models / "gemma2").with_chat_template(str(tmp_path / "chat.jinja"))
    fields = contents(exported(bundle, models / "gemma2.gguf", tmp_path / "m.gguf"))[0]
    assert fields["tokenizer.chat_template"].startswith(template)
    assert (fields["tokenizer.ggml.eos_token_id"], fields["tokenizer.ggml.eot_token_id"]) == (259, 257)

    # A model that is loaded from the result keeps the layout, and its tokenizer may change again.
    loaded = ft.load(tmp_path / "m.gguf")
    ft.save(tmp_path / "again.gguf", loaded.with_chat_template("chatml"))
    assert "<|im_end|>" in contents(tmp_path / "again.gguf")[0]["tokenizer.chat_template"]
    with pytest.raises(ft.InputError, match="<tool>"):
        ft.save(tmp_path / "grown.gguf", loaded.with_tokens(["<tool>"]))


@pytest.mark.parametrize("rows", [VOCAB - 20, VOCAB + 32])
def test_spare_rows_of_the_vocabulary_may_differ(models, tmp_path, rows):
    module = stock(models / "starcoder2")
    module.resize_token_embeddings(rows, mean_resizing=False)
    module.save_pretrained(shutil.copytree(models / "starcoder2", tmp_path / "resized"))
    tensors = contents(exported(ft.load(tmp_path / "resized"), models / "starcoder2.gguf", tmp_path / "m.gguf"))[1]
    expected = contents(models / "starcoder2.gguf")[1]
    expected["token_embd.weight"][rows:] = 0
    assert_same_bits(tensors, expected)


def test_the_file_of_another_model_is_refused_with_the_first_matrix_that_it_lacks(refused, corpus, models, tmp_path):
    arguments = ("--model", models / "glm4", "--data", corpus, "--gguf-like", models / "gemma2.gguf")
    assert "gemma2.gguf lacks the matrix embed." in refused("quantize", *arguments, "--out", tmp_path / "run")
    assert not (tmp_path / "run" / "config.json").exists()

    bundle = ft.load(models / "gemma2")
    for matrix in ("blocks.1.mlp.up_proj", "blocks.0.self_attn.o_proj"):
        bundle = edited(bundle, f"{matrix}.weight", lambda weight: torch.randn_like(weight) * weight.std())
        with pytest.raises(ft.InputError, match=f"lacks the matrix {matrix}"):
            ft.io.gguf_like(bundle, models / "gemma2.gguf")


@pytest.mark.parametrize(
    ("leaf", "change", "message"),
    [
        (
            "blocks.1.input_layernorm.weight",
            lambda x: x + 0.1,
            "blk.1.attn_norm.weight, which differs .* by a constant",
        ),
        ("blocks.1.input_layernorm.weight", lambda x: x + 1, "differ from the model by different offsets"),
        ("blocks.1.input_layernorm.weight", lambda x: x.flip(0), "blk.1.attn_norm.weight, which matches nothing"),
        ("blocks.0.mlp.up_proj.weight", lambda x: x * 1.2, "blk.0.ffn_up.weight, which differs .* by a constant"),
    ],
)
def test_an_edit_that_could_be_the_converters_is_refused(models, leaf, change, message):
    with pytest.raises(ft.InputError, match=message):
        ft.io.gguf_like(edited(ft.load(models / "gemma2"), leaf, change), models / "gemma2.gguf")


def test_equal_norms_are_not_told_apart_by_a_guess(models, monkeypatch):
    monkeypatch.setattr(gguf, "MODEL_ARCH_NAMES", {})  # This is an architecture that the package does not know yet.
    like = models / "qwen2_moe-featureless.gguf"
    ft.io.gguf_like(ft.load(models / "qwen2_moe-featureless"), like)
    ft.io.gguf_like(ft.load(models / "qwen2_moe-tuned"), models / "qwen2_moe.gguf")
    with pytest.raises(ft.InputError, match=r"layernorm\.weight no better than"):
        ft.io.gguf_like(ft.load(models / "qwen2_moe-featureless-tuned"), like)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        (
            "llama",
            {"rope_scaling": LLAMA_3_ROPE | {"original_max_position_embeddings": 64}},
            "rope_freqs.weight, which no",
        ),
        ("llama", {"rope_theta": 5e4}, "rope.freq_base = 10000, and the model's config has 50000"),
        ("qwen2_moe", {"num_experts_per_tok": 3}, "expert_used_count = 2"),
        (
            "starcoder2",
            {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}},
            "linear scaling",
        ),
    ],
)
def test_what_would_be_copied_must_still_be_true(models, tmp_path, name, settings, message):
    folder = shutil.copytree(models / name, tmp_path / name)
    (folder / "config.json").write_text(json.dumps(read_json(folder / "config.json") | settings))
    with pytest.raises(ft.InputError, match=message):
        ft.io.gguf_like(ft.load(folder), models / f"{name}.gguf")


def test_another_vocabulary_or_shape_is_refused(models):
    bundle, like = ft.load(models / "llama"), models / "llama.gguf"
    with pytest.raises(ft.InputError, match=r"its token 260 is '\[PAD260\]', and the model's is '<tool>'"):
        ft.io.gguf_like(bundle.with_tokens(["<tool>"]), like)
    shallow = replace(bundle, params={name: leaf for name, leaf in bundle.params.items() if "blocks.1." not in name})
    with pytest.raises(ft.InputError, match="the model has no such block"):
        ft.io.gguf_like(shallow, like)
    narrow = replace(bundle, params=ft.axes.take(bundle.axes, bundle.params, {"mlp.1": torch.arange(96)}))
    with pytest.raises(ft.InputError, match=r"lacks the matrix blocks\.1\.gate"):
        ft.io.gguf_like(narrow, like)


@needs_llama_cpp
def test_bad_files_and_flags_are_refused(refused, models, tmp_path):
    like = models / "starcoder2.gguf"
    run("llama-quantize", like, tmp_path / "q8.gguf", "Q8_0", 1)
    run("llama-gguf-split", "--split-max-tensors", 20, like, tmp_path / "part")
    (tmp_path / "short.gguf").write_bytes(like.read_bytes()[:-5000])
    with_nan = numpy.fromfile(like, "u1")
    with_nan[next(t.data_offset for t in gguf.GGUFReader(like).tensors if t.name == "blk.1.ffn_up.weight") :][:64] = 255
    with_nan.tofile(tmp_path / "nan.gguf")
    messages = {
        "q8.gguf": "is quantized",
        "part-00001-of-00002.gguf": "one part of a split model",
        "short.gguf": "not a whole GGUF file",
        "nan.gguf": "blk.1.ffn_up.weight",
        "absent.gguf": "There is no file",
    }
    export = ("export", models / "starcoder2", "--gguf-like")
    for name, message in messages.items():
        assert message in refused(*export, tmp_path / name, "--out", tmp_path / "m.gguf")
    assert "must end in .gguf" in refused(*export, like, "--out", tmp_path / "folder")
    arguments = ("quantize --format w4a16 --model", models / "starcoder2", "--gguf-like", like, "--out", tmp_path / "r")
    assert "a server's format" in refused(*arguments)
    assert not (tmp_path / "m.gguf").exists()
