"""LoRA against its formula and against PEFT."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import functrain as ft
from helpers import (
    CONFIGS,
    MIXTURES,
    assert_close,
    assert_same_bits,
    batch,
    bundle_of,
    read_json,
    snapshot,
    stock,
    tokens,
)

IDS = tokens(2, 9)


def trained(bundle, steps=3, lr=0.02):
    step = ft.make_step(ft.losses.next_token(bundle.model), ft.optim.adamw(lr), axes=bundle.axes, frozen=bundle.frozen)
    state = step.init(ft.tree.map(torch.clone, bundle.params), masks=bundle.masks)
    for seed in range(steps):
        state, _ = step(state, batch(seed), donate=True)
    return bundle.at(state)


def logits(bundle):
    return bundle.model.apply(bundle.params, IDS)


def with_peft(base, adapter):
    from peft import PeftModel

    return PeftModel.from_pretrained(stock(base), adapter)(IDS).logits


@pytest.mark.parametrize(
    "family, matrices",
    [
        *((family, ["blocks.*"]) for family in ("llama", "qwen3", "gpt2", "opt", "gpt_neox", "phi3", "gemma3_text")),
        *((family, ["blocks.*"]) for family in (*MIXTURES, "qwen3_moe-mixed", "granitemoehybrid")),
        ("granitemoe", ["*.q", "blocks.0.up", "blocks.1.down"]),
        ("gpt2", ["*.q", "*.v", "blocks.1.down"]),
        ("gpt_neox", ["*.k", "head"]),
        ("llama", ["blocks.0.o", "embed"]),
    ],
)
def test_peft_loads_our_adapter_and_gives_the_merged_models_logits(family, matrices, tmp_path):
    ft.save(tmp_path / "base", bundle_of(family))
    base = ft.load(tmp_path / "base")
    start = ft.overlays.lora(base, 3, alpha=5, matrices=matrices)
    tuned = trained(start)
    assert_close(logits(start), logits(base), 1e-6)
    assert_same_bits({name: tuned.params[name] for name in base.params}, base.params)
    assert not torch.allclose(logits(tuned), logits(base), atol=1e-2)
    ft.save(tmp_path / "merged", tuned)
    ft.io.save_adapter(tmp_path / "adapter", tuned, str(tmp_path / "base"))
    assert_close(stock(tmp_path / "merged")(IDS).logits, logits(tuned), 1e-4)
    assert_close(with_peft(tmp_path / "base", tmp_path / "adapter"), logits(tuned), 1e-4)
    assert_close(logits(ft.load(tmp_path / "adapter")), logits(tuned), 1e-4)


def test_trained_embeddings_go_into_the_adapter(tmp_path):
    ft.save(tmp_path / "base", bundle_of("gpt2"))
    start = ft.overlays.lora(ft.load(tmp_path / "base"), 2)
    tuned = trained(replace(start, frozen=tuple(set(start.frozen) - {"embed.weight", "positions.weight"})))
    ft.io.save_adapter(tmp_path / "adapter", tuned, str(tmp_path / "base"))
    assert_close(with_peft(tmp_path / "base", tmp_path / "adapter"), logits(tuned), 1e-4)


def test_an_adapter_fits_the_padded_folder_of_a_pruned_model(tmp_path):
    base = bundle_of("llama")
    kept = {"mlp.0": torch.arange(20), "group.1": torch.arange(1), "residual": torch.arange(24)}
    ft.save(tmp_path / "base", replace(base, params=ft.axes.take(base.axes, base.params, kept)))
    tuned = trained(ft.overlays.lora(ft.load(tmp_path / "base"), 2))
    assert len(tuned.params["blocks.0.up.lora_b"]) == 20
    ft.io.save_adapter(tmp_path / "adapter", tuned, str(tmp_path / "base"))
    assert_close(with_peft(tmp_path / "base", tmp_path / "adapter"), logits(tuned), 1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "family, settings",
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True, "alpha_pattern": {"up_proj": 3}}),
        ("llama", {"target_modules": ["q_proj", "embed_tokens"], "rank_pattern": {"q_proj": 2}}),
        ("llama", {"modules_to_save": ["lm_head", "norm"]}),
        ("llama", {"layers_to_transform": [1]}),
        ("llama", {"layers_to_transform": 0, "layers_pattern": "layers", "target_modules": ["up_proj"]}),
        ("llama", {"target_modules": r".*\.0\.mlp\.\w+_proj", "exclude_modules": ["up_proj"]}),
        ("llama", {"target_modules": ["lm_head", "up_proj", "q_proj"], "modules_to_save": ["mlp"]}),
        ("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True}),
        (CONFIGS["gpt2"] | {"n_positions": 32}, {"target_modules": ["wpe"]}),
        ("mixtral", {"target_modules": ["q_proj", "gate"]}),
        ("gpt_neox", {"target_modules": "all-linear"}),
        ("llama-biased", {"bias": "all"}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("granitemoe", {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "experts.down_proj"]}),
        ("mixtral", {"target_modules": "all-linear"}),
        ("qwen3_moe", {"target_modules": ["gate_proj", "up_proj", "o_proj"]}),
        ("gpt_neox", {"bias": "all", "modules_to_save": ["final_layer_norm"]}),
    ],
)
def test_we_load_pefts_adapter_alone_or_beside_its_base(family, settings, tmp_path):
    from peft import LoraConfig, get_peft_model

    ft.save(tmp_path / "base", bundle_of(family))
    theirs = get_peft_model(stock(tmp_path / "base"), LoraConfig(r=4, lora_alpha=7, **settings)).eval()
    for place, leaf in enumerate(leaf for leaf in theirs.parameters() if leaf.requires_grad):
        leaf.data += 0.1 * ft.random.normal(ft.random.key(place), leaf.shape)
    theirs.save_pretrained(tmp_path / "adapter")
    assert_close(logits(ft.load(tmp_path / "adapter")), theirs(IDS).logits, 1e-4)
    shutil.copytree(tmp_path / "adapter", tmp_path / "base", dirs_exist_ok=True)
    ft.save(tmp_path / "again", ft.load(tmp_path / "base"))
    assert_close(stock(tmp_path / "again")(IDS).logits, theirs(IDS).logits, 1e-4)


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"use_dora": True}, "use_dora = True, not plain LoRA"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights = 'pissa'"),
        ({"base_model_name_or_path": "./gone"}, "adapter for './gone'. There is no model"),
        ({"base_model_name_or_path": "adapter"}, "no model with weights of its own"),
        ({"base_model_name_or_path": "other"}, "does not fit its base model"),
    ],
)
def test_an_adapter_that_would_give_another_model_is_refused(change, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ft.save("other", bundle_of(CONFIGS["llama"] | {"intermediate_size": 40}))
    ft.io.save_adapter("adapter", ft.overlays.lora(bundle_of("llama"), 2), "base")
    file = tmp_path / "adapter/adapter_config.json"
    file.write_text(json.dumps(read_json(file) | {"base_model_name_or_path": "other"} | change))
    with pytest.raises(ft.InputError, match=cause):
        ft.load("adapter")


@pytest.mark.parametrize(
    "family, dropped, change, cause",
    [
        ("llama", ".layers.1.", {}, "lacks the factors of model.layers.1.self_attn.q_proj"),
        ("mixtral", ".layers.1.mlp.", {}, "lacks the factors of model.layers.1.mlp.experts.gate_up_proj"),
        ("llama", None, {"layers_to_transform": [0]}, "has factors for model.layers.1.self_attn.q_proj"),
        ("llama", None, {"modules_to_save": ["lm_head"]}, "lacks lm_head.weight"),
    ],
)
def test_an_adapter_whose_tensors_are_not_those_of_its_config_is_refused(family, dropped, change, cause, tmp_path):
    ft.save(tmp_path / "base", bundle_of(family))
    folder = tmp_path / "adapter"
    ft.io.save_adapter(folder, ft.overlays.lora(ft.load(tmp_path / "base"), 2), str(tmp_path / "base"))
    tensors = load_file(folder / "adapter_model.safetensors")
    kept = {name: tensor.clone() for name, tensor in tensors.items() if not dropped or dropped not in name}
    save_file(kept, folder / "adapter_model.safetensors")
    config = read_json(folder / "adapter_config.json") | {"base_model_name_or_path": str(tmp_path / "base")} | change
    (folder / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(ft.InputError, match=cause):
        ft.load(folder)


def test_an_adapters_folder_holds_no_path_and_still_finds_a_local_base(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ft.save("CANARY/base", bundle_of("llama"))
    records = [{"prompt": f"{number}+1=", "completion": str(number + 1)} for number in range(9)]
    (tmp_path / "records.json").write_text(json.dumps(records))
    cli("finetune --model CANARY/base --lora-rank 2 --steps 2 --no-keep-best --data records.json --out run")
    assert not [file for file, content in snapshot("run/adapter").items() if b"CANARY" in content]
    expected = logits(ft.load("run"))
    monkeypatch.chdir("CANARY")
    assert_close(logits(ft.load(tmp_path / "run/adapter")), expected, 1e-4)

    shared = shutil.copytree(tmp_path / "run/adapter", tmp_path / "shared")
    assert_close(with_peft("base", shared), expected, 1e-4)
    with pytest.raises(ft.InputError, match=r"does not name its base model\. Put that model's files beside"):
        ft.load(shared)
    shutil.copytree(shared, "base", dirs_exist_ok=True)
    assert_close(logits(ft.load("base")), expected, 1e-4)


def test_an_adapter_does_not_take_the_base_of_the_one_whose_place_it_took(tmp_path):
    for name, rank in (("first", 2), ("second", 3)):
        ft.save(tmp_path / f"{name}-base", bundle_of("llama"))
        ft.io.save_adapter(tmp_path / name, ft.overlays.lora(bundle_of("llama"), rank), str(tmp_path / f"{name}-base"))
    shutil.copytree(tmp_path / "second", tmp_path / "first", dirs_exist_ok=True)
    with pytest.raises(ft.InputError, match="does not name its base model"):
        ft.load(tmp_path / "first")


def test_an_adapter_that_vllm_refuses_points_to_the_merged_model(caplog, tmp_path):
    base = ft.load("tiny-llama")
    ft.io.save_adapter(tmp_path / "plain", ft.overlays.lora(base, 2), "me/base")
    assert "vLLM" not in caplog.text
    with_rows = ft.overlays.template_rows(ft.overlays.lora(base.with_chat_template("chatml"), 2))
    ft.io.save_adapter(tmp_path / "rows", with_rows, "me/base")
    assert "vLLM refuses it" in caplog.text and "merged model" in caplog.text


def test_frozen_weights_stay_in_16_bits_and_give_the_gradients_of_32(tmp_path):
    ft.save(tmp_path, bundle_of("llama-biased"), dtype="bfloat16")
    narrow = trained(ft.overlays.lora(ft.load(tmp_path), 2))
    assert {leaf.dtype for name, leaf in narrow.params.items() if name in narrow.frozen and leaf.ndim == 2} == {
        torch.bfloat16
    }
    own, rows, saved = {k: x for k, x in narrow.params.items() if k not in narrow.frozen}, batch(0, 32, 40), []

    def gradient(params):
        def loss(own):
            return ft.losses.next_token(narrow.model)(params | own, rows, None)

        return ft.autodiff.value_and_grad(loss, own, first_order=True)

    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(tuple(x.shape)) or x, lambda x: x):
        found = gradient(narrow.params)
    assert_close(found, gradient(ft.tree.map(torch.Tensor.float, narrow.params)), 1e-4)
    assert saved and not {(32, 48), (48, 32)} & set(saved)
    assert {leaf.dtype for leaf in ft.overlays.fold(narrow).params.values()} == {torch.float32}


@pytest.mark.parametrize("format, name", [(None, "model"), ("w4a16", "model"), ("q4_0", "model.gguf")])
def test_merging_keeps_the_zeros_and_the_format(format, name, tmp_path):
    base = bundle_of(CONFIGS["llama"] | {"intermediate_size": 64})
    small = ft.passes.run(base, [batch()], [ft.passes.sparsify("2:4")])
    ft.save(tmp_path / f"small-{name}", ft.quantize(small, [batch()], format) if format else small)
    small = ft.load(tmp_path / f"small-{name}")
    tuned = trained(ft.overlays.lora(small, 4), lr=0.01)
    ft.save(tmp_path / name, tuned)
    merged = ft.load(tmp_path / name)
    assert_close(logits(merged), logits(tuned), 1e-4)
    assert merged.model.overlaid(merged.params) == small.model.overlaid(small.params)
    for leaf in (f"{matrix}.weight" for names in base.model.matrices for matrix in names):
        assert (merged.params[leaf] != 0).unflatten(1, (-1, 4)).sum(2).max() == 2
    assert not torch.equal(merged.params["blocks.0.up.weight"], small.params["blocks.0.up.weight"])
    with pytest.raises(ft.InputError, match="its update is masked"):
        ft.io.save_adapter(tmp_path / "adapter", tuned, "base")


def test_saving_where_a_model_and_its_adapter_lie_loses_neither(tmp_path):
    ft.save(folder := tmp_path / "both", bundle_of("llama"))
    ft.io.save_adapter(tmp_path / "adapter", first := trained(ft.overlays.lora(ft.load(folder), 2)), str(folder))
    shutil.copytree(tmp_path / "adapter", folder, dirs_exist_ok=True)
    ft.io.save_adapter(folder, second := trained(first), str(folder))
    assert_close(logits(merged := ft.load(folder)), logits(second), 1e-5)
    adapter = (folder / "adapter_model.safetensors").read_bytes()
    ft.save(folder, merged, overwrite=True)
    assert_close(logits(ft.load(folder)), logits(second), 1e-5)
    assert (folder / "old-adapter/adapter_model.safetensors").read_bytes() == adapter
