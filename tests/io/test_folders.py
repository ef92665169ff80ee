"""Model folders as other tools leave them."""

import json
import logging
import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.multiprocessing.reductions import StorageWeakRef

import functrain as ft
from helpers import CONFIGS, assert_close, assert_same_bits, batch, bundle_of, read_json, stock, tokens

WIDE = CONFIGS["llama"] | {"hidden_size": 64, "intermediate_size": 128}


def with_config(folder, **more):
    (folder / "config.json").write_text(json.dumps(read_json(folder / "config.json") | more))


def test_plain_weights_with_a_sparsity_config_are_loaded(tmp_path):
    ft.save(tmp_path, sparse := ft.passes.run(bundle_of("llama"), [], [ft.passes.sparsify("2:4", "sparse_magnitude")]))
    (tmp_path / "functrain.json").unlink()
    scheme = {"quant_method": "compressed-tensors", "sparsity_config": {"format": "dense", "sparsity_structure": "2:4"}}
    with_config(tmp_path, quantization_config=scheme)
    assert_same_bits(ft.load(tmp_path).masks, sparse.masks)
    with_config(tmp_path, quantization_config=scheme | {"sparsity_config": {"format": "sparse-24-bitmask"}})
    with pytest.raises(ft.InputError, match="sparse-24-bitmask"):
        ft.load(tmp_path)


def test_an_export_leaves_out_what_is_large_or_no_longer_true(tmp_path, caplog):
    ft.save(tmp_path / "source", bundle_of("llama"))
    for name, size in {"hf_quant_config.json": 2, "recipe.yaml": 2, "train.jsonl": 5 << 20, "USE_POLICY.md": 9}.items():
        (tmp_path / "source" / name).write_bytes(b" " * size)
    with caplog.at_level(logging.INFO, "functrain"):
        ft.save(tmp_path / "out", ft.load(tmp_path / "source"))
    assert "leave out hf_quant_config.json, recipe.yaml, train.jsonl" in caplog.text
    assert {x.name for x in (tmp_path / "source").iterdir()} - {x.name for x in (tmp_path / "out").iterdir()} == {
        "hf_quant_config.json", "recipe.yaml", "train.jsonl",
    }  # fmt: skip


@pytest.mark.parametrize("share", [0.05, 0.2])
def test_a_few_zeros_are_held_and_those_of_rounding_are_not(share, cli, corpus, tmp_path):
    sparse = ft.passes.run(bundle_of(WIDE), [], [ft.passes.sparsify(share, "sparse_magnitude")])
    ft.save(tmp_path / "sparse", replace(sparse, masks={}), dtype="bfloat16")
    cli("pretrain --steps 3 --length 16 --model", tmp_path / "sparse", "--data", corpus, "--out", tmp_path / "run")
    assert_same_bits(
        {k: x != 0 for k, x in ft.load(tmp_path / "run").params.items() if k in sparse.masks}, sparse.masks
    )
    small = ft.overlays.add(bundle_of(WIDE), ft.quant.Quantizer("int4", "group", 32))
    model, params = ft.quant.unquantized(small.model, small.params)
    ft.save(tmp_path / "rounded", replace(small, model=model, params=params), dtype="bfloat16")
    assert (params["blocks.0.up.weight"] == 0).float().mean() > 0.05 and not ft.load(tmp_path / "rounded").masks


@pytest.mark.parametrize("scheme", ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8_DYNAMIC"])
def test_compressed_tensors_own_folders_give_its_own_weights(scheme, tmp_path):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    ft.save(tmp_path / "plain", bundle_of(WIDE | {"hidden_size": 128, "intermediate_size": 256}))
    theirs, group, expected = stock(tmp_path / "plain"), preset_name_to_scheme(scheme, ["Linear"]), {}
    apply_quantization_config(theirs, QuantizationConfig(config_groups={"all": group}, ignore=["lm_head"]))
    for name, module in ((name, x) for name, x in theirs.named_modules() if hasattr(x, "weight_scale")):
        groups = module.weight.data.unflatten(1, (module.weight_scale.shape[1], -1))
        scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), group.weights)
        module.weight_scale.data, module.weight_zero_point.data = scale, zero
        expected[f"{name}.weight"] = fake_quantize(module.weight.data, scale, zero, group.weights)
    (compressor := ModelCompressor.from_pretrained_model(theirs)).compress_model(theirs)
    theirs.save_pretrained(tmp_path / "small")
    compressor.update_config(tmp_path / "small")
    found = ft.models.to_stock_weights((ours := ft.load(tmp_path / "small")).model, ours.params)
    assert len(expected) == 14
    assert_close({name: found[name] for name in expected}, expected, 1e-6)


@pytest.mark.parametrize(
    "preset, status",
    [
        ("W8A16", "frozen"),
        ("W8A16", "compressed"),
        ("W8A16", "decompressed"),
        ("W4A16_ASYM", "frozen"),
        ("FP8_DYNAMIC", "calibration"),
    ],
)
def test_float_weights_beside_their_scales_give_transformers_logits(preset, status, tmp_path):
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    ft.save(tmp_path, bundle_of(WIDE | {"hidden_size": 128, "intermediate_size": 256}))
    (tmp_path / "functrain.json").unlink()
    kind = preset_name_to_scheme(preset, ["Linear"]).weights
    stored = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        groups = stored[name].unflatten(1, (-1, kind.group_size or stored[name].shape[1]))
        # The range is halved, so that rounding also has to clip.
        stored[f"{name}_scale"], zero = calculate_qparams(groups.amin(2) / 2, groups.amax(2) / 2, kind)
        if not kind.symmetric or status in ("calibration", "frozen"):
            stored[f"{name}_zero_point"] = zero
    save_file(stored, tmp_path / "model.safetensors")
    group = {"targets": ["Linear"], "weights": json.loads(kind.model_dump_json()), "format": "dense"}
    scheme = {"quant_method": "compressed-tensors", "format": "dense", "quantization_status": status}
    with_config(tmp_path, quantization_config=scheme | {"config_groups": {"all": group}, "ignore": ["lm_head"]})
    with torch.no_grad():
        expected = stock(tmp_path)(tokens()).logits
    for paged in (False, True):
        loaded = ft.load(tmp_path, paged=paged)
        assert_close(loaded.model.apply(loaded.params, tokens()), expected, 1e-4)


def test_scales_with_no_config_and_codes_with_no_scales_are_refused(tmp_path):
    ft.save(tmp_path, bundle_of("llama"))
    stored = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    name = "model.layers.0.mlp.down_proj.weight"
    changes = {
        "no quantization_config for compressed-tensors": {f"{name}_scale": torch.full((32, 1), 0.01)},
        "lack its scales": {name: torch.ones(32, 48, dtype=torch.int8)},
    }
    for cause, change in changes.items():
        save_file(stored | change, tmp_path / "model.safetensors")
        with pytest.raises(ft.InputError, match=cause):
            ft.load(tmp_path)


def test_a_last_group_of_compressed_tensors_may_be_short(tmp_path):
    ft.save(tmp_path, bundle_of("llama"))
    (tmp_path / "functrain.json").unlink()
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "int", "strategy": "group", "group_size": 32}}
    scheme = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": {"all": group}}
    with_config(tmp_path, quantization_config=scheme)
    stored, name = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp.down_proj.weight"
    stored |= {name: torch.ones(32, 48, dtype=torch.int8), f"{name}_scale": torch.tensor([[2.0, 3.0]] * 32)}
    save_file({name: x.clone() for name, x in stored.items()}, tmp_path / "model.safetensors")
    assert ft.load(tmp_path).params["blocks.0.down.weight"][0].tolist() == [2] * 32 + [3] * 16


def words(codes, bits, order=None):
    """Along the last axis, the first code in the lowest bits."""
    parts = codes.unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return sum(parts[..., place] << bits * place for place in range(32 // bits)).int().contiguous()


@pytest.mark.parametrize(
    "scheme",
    [
        {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True},
        {"quant_method": "gptq", "bits": 8, "group_size": 64, "checkpoint_format": "gptq_v2"},
        {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True},
    ],
    ids=["gptq", "gptq_v2", "awq"],
)
@pytest.mark.parametrize("config", [WIDE, CONFIGS["gpt2"] | {"n_embd": 64, "n_inner": 128}], ids=["llama", "gpt2"])
def test_gptq_and_awq_folders_are_read_as_their_layouts_say(scheme, config, tmp_path):
    ft.save(tmp_path, base := bundle_of(config))
    (tmp_path / "functrain.json").unlink()
    with_config(tmp_path, quantization_config=scheme)
    stored, expected, bits = load_file(tmp_path / "model.safetensors"), {}, scheme["bits"]
    torch.manual_seed(0)
    for name in [name for name in stored if re.search(r"(_proj|c_attn|c_fc)\.weight", name)]:
        as_stored = torch.clone if ".c_" in name else torch.t  # GPT-2's matrices are (in, out)
        (inputs, outputs), module = as_stored(stored.pop(name)).shape, name.removesuffix("weight")
        groups = (torch.randperm(inputs) if scheme.get("desc_act") else torch.arange(inputs)) // scheme["group_size"]
        codes, zeros = (torch.randint(1, 2**bits, (n, outputs)) for n in (inputs, inputs // scheme["group_size"]))
        scales = torch.rand(zeros.shape).half()
        expected[name] = as_stored((codes - zeros[groups]) * scales[groups].float())
        if scheme["quant_method"] == "awq":
            own = {name: words(x, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for name, x in (("qweight", codes), ("qzeros", zeros))}
        else:
            own = {"qweight": words(codes.T, bits).T.contiguous(), "g_idx": groups.int(), "bias": torch.zeros(outputs)}
            own["qzeros"] = words(zeros - int("checkpoint_format" not in scheme), bits)
        stored |= {module + key: x for key, x in (own | {"scales": scales}).items()}
    save_file({name: x.clone() for name, x in stored.items()}, tmp_path / "model.safetensors")
    for paged in (False, True):
        found = ft.models.to_stock_weights(base.model, ft.load(tmp_path, paged=paged).params)
        assert_same_bits({name: found[name] for name in expected}, expected)
    with_config(tmp_path, quantization_config=scheme | {"bits": 3})
    with pytest.raises(ft.InputError, match="3 bits"):
        ft.load(tmp_path)


@pytest.mark.parametrize(
    "settings, stored_zero, true_zero",
    [
        ({"sym": True, "checkpoint_format": "gptq"}, 7, 8),
        ({"sym": True, "checkpoint_format": "gptq"}, 8, 8),
        ({"sym": True, "checkpoint_format": "gptq_v2"}, 7, 8),
        ({"sym": False, "checkpoint_format": "gptq"}, 8, 9),
        ({"sym": False, "format": "gptq_v2"}, 5, 5),
    ],
)
def test_the_zero_point_of_gptq_is_read_however_its_format_is_labelled(settings, stored_zero, true_zero, tmp_path):
    ft.save(tmp_path, bundle_of("llama"))
    (tmp_path / "functrain.json").unlink()
    with_config(tmp_path, quantization_config={"quant_method": "gptq", "bits": 4, "group_size": -1} | settings)
    stored = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    module = "model.layers.0.mlp.down_proj"
    codes = torch.arange(32 * 48).view(32, 48) % 16
    del stored[f"{module}.weight"]
    stored[f"{module}.qweight"] = words(codes, 4).T.contiguous()
    stored[f"{module}.qzeros"] = words(torch.full((1, 32), stored_zero), 4)
    stored[f"{module}.scales"] = torch.full((1, 32), 0.25)
    save_file(stored, tmp_path / "model.safetensors")
    assert_same_bits(ft.load(tmp_path).params["blocks.0.down.weight"], (codes - true_zero) * 0.25)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text"])
@pytest.mark.parametrize("head", ["another", "the same", "in place of the embedding"])
def test_a_tied_config_with_a_head_in_its_file_gives_transformers_logits(family, head, tmp_path):
    ft.save(tmp_path / "source", bundle_of(family))
    file = tmp_path / "source/model.safetensors"
    stored = {name: tensor.clone() for name, tensor in load_file(file).items()}
    embedding = next(name for name in stored if name.endswith(("embed_tokens.weight", "wte.weight")))
    stored["lm_head.weight"] = stored[embedding].flip(0) if head == "another" else stored[embedding].clone()
    if head == "in place of the embedding":
        del stored[embedding]
    save_file(stored, file, {"format": "pt"})
    expected = stock(tmp_path / "source")(tokens()).logits
    for paged in (True, False):
        loaded = ft.load(tmp_path / "source", paged=paged)
        assert loaded.model.config.tied == (head != "another")
        assert_close(loaded.model.apply(loaded.params, tokens()), expected, 1e-4)
    ft.save(tmp_path / "again", loaded)
    assert_close(stock(tmp_path / "again")(tokens()).logits, expected, 1e-5)


def test_a_gguf_file_of_an_unknown_type_or_version_is_not_called_damaged(tmp_path):
    import gguf

    ft.save(tmp_path / "m.gguf", bundle_of("llama"))
    whole = (tmp_path / "m.gguf").read_bytes()
    field = gguf.GGUFReader(tmp_path / "m.gguf").tensors[0].field
    type_at = field.offset + sum(part.nbytes for part in field.parts[:4])
    changed = {
        "the tensor token_embd.weight in the unknown type 137": (type_at, (137).to_bytes(4, "little")),
        "the unknown GGUF version 4": (4, (4).to_bytes(4, "little")),
        "big-endian": (4, (3).to_bytes(4, "big")),
    }
    for cause, (start, content) in changed.items():
        (tmp_path / "other.gguf").write_bytes(whole[:start] + content + whole[start + 4 :])
        with pytest.raises(ft.InputError, match=cause):
            ft.load(tmp_path / "other.gguf")


def test_a_config_value_that_the_decoder_lacks_runs_wrapped(cli, corpus, tmp_path):
    ft.save(tmp_path / "m", bundle_of("llama"))
    with_config(tmp_path / "m", hidden_act="mish")
    found = ft.load(tmp_path / "m", wrap=True)
    assert_close(
        found.model.apply(found.params | found.buffers, tokens()), stock(tmp_path / "m")(tokens()).logits, 1e-5
    )
    flags = ("--model", tmp_path / "m", "--length 16 --data", corpus)
    cli("diagnose --steps 2", *flags, "--out", tmp_path / "run")
    cli("export", tmp_path / "run", "--out", tmp_path / "exported")
    assert read_json(tmp_path / "exported/config.json")["hidden_act"] == "mish"
    cli("prune-train", *flags, "--out", tmp_path / "pruned")
    pruned = ft.load(tmp_path / "pruned")
    assert ft.tree.size(pruned.params) < ft.tree.size(found.params)
    assert_close(pruned.model.apply(pruned.params, tokens()), stock(tmp_path / "pruned/model")(tokens()).logits, 1e-4)


def test_a_weight_that_is_nan_is_named(refused, corpus, tmp_path):
    ft.save(tmp_path / "m", bundle_of("llama"))
    stored = {name: x.clone() for name, x in load_file(tmp_path / "m/model.safetensors").items()}
    stored["model.layers.1.mlp.up_proj.weight"][3, 4] = torch.nan
    save_file(stored, tmp_path / "m/model.safetensors")
    for command in ("eval", f"pretrain --out {tmp_path}/run", f"quantize --out {tmp_path}/run"):
        assert "blocks.1.up.weight" in refused(command, "--model", tmp_path / "m", "--data", corpus)


@pytest.mark.parametrize("family", ["llama", "gpt2", "granitemoe"])
def test_donating_loaded_weights_frees_them_though_their_bundle_lives(family, tmp_path):
    ft.save(tmp_path, bundle_of(family))
    base = ft.load(tmp_path)
    storages = [StorageWeakRef(leaf.untyped_storage()) for leaf in base.params.values()]
    step = ft.make_step(ft.losses.next_token(base.model), ft.optim.adamw(1e-3))
    list(ft.loop(step, step.init(base.params), ft.data.from_batches([batch()]), 2, donate=True))
    assert all(storage.expired() for storage in storages)
