"""LoRA on transformers' own models, against PEFT."""

import json
import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import functrain as ft
from functrain_recipes.options.lora import LoraOptions, trainable
from helpers import CONFIGS, assert_close, read_json, tokens
from wrapped_families import FAMILIES, VOCAB, published, stock

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

IDS = tokens(2, 9)
SMALL = {"vocab_size": VOCAB, "hidden_size": 32, "num_hidden_layers": 2}
OTHERS = {
    "gpt2": SMALL | {"model_type": "gpt2", "n_head": 2, "n_positions": 64},
    "mamba2": SMALL | {"model_type": "mamba2", "num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 16},
    "gemma3": {
        "model_type": "gemma3",
        "text_config": CONFIGS["gemma3_text"] | {"vocab_size": VOCAB},
        "vision_config": {
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "vision_use_head": False,
        },
        "mm_tokens_per_image": 4,
    },
    "mixtral": CONFIGS["mixtral"] | {"vocab_size": VOCAB},
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: published(config, tmp_path_factory.mktemp(name)) for name, config in (FAMILIES | OTHERS).items()}


def logits(bundle):
    return bundle.model.apply(bundle.params, IDS)


def moved(bundle):
    """Each leaf that would be trained is far from its start."""
    names = [name for name in bundle.params if name not in bundle.frozen]
    noise = {name: 0.1 * ft.random.normal(ft.random.key(i), bundle.params[name].shape) for i, name in enumerate(names)}
    return replace(bundle, params=bundle.params | {name: bundle.params[name] + noise[name] for name in names})


def each_class(folder):
    config_class = type(AutoConfig.from_pretrained(folder))
    autos = [
        auto for auto in (AutoModelForCausalLM, AutoModelForImageTextToText) if config_class in auto._model_mapping
    ]
    return [auto.from_pretrained(folder, dtype=torch.float32) for auto in autos]


def assert_adapter_gives(expected, folder, adapter):
    from peft import PeftModel

    for module in each_class(folder):
        module.resize_token_embeddings(expected.shape[-1])
        adapted = PeftModel.from_pretrained(module, adapter)
        assert_close(adapted(input_ids=IDS).logits, expected, 1e-4)
        # A layer that the config names by mistake, such as a tower's, would be left with a B of zero.
        assert all(factor.any() for name, factor in adapted.named_parameters() if "lora_B" in name)
    assert_close(logits(ft.load(adapter, wrap=True)), expected, 1e-4)


@pytest.mark.parametrize(
    "family, settings",
    [
        *((family, {}) for family in FAMILIES | OTHERS),
        ("qwen3_5_moe", {"lora_matrices": ("down", "blocks.0.*in_proj_z", "head")}),
        ("gpt_oss", {"lora_matrices": ("up",), "train_embeddings": True}),
        ("granitemoehybrid", {"lora_matrices": ("out_proj", "embed")}),
        ("gpt2", {"train_embeddings": True}),
        ("qwen3_5", {"train_embeddings": True}),
    ],
)
def test_peft_puts_our_adapter_on_each_class_of_the_base(folders, family, settings, tmp_path):
    base = ft.load(folders[family], wrap=True)
    tuned = moved(trainable(LoraOptions(lora_rank=3, lora_alpha=5, **settings), base))
    assert not torch.allclose(logits(tuned), logits(base), atol=1e-2)
    ft.io.save_adapter(tmp_path / "adapter", tuned, str(folders[family]))
    assert_adapter_gives(logits(tuned), folders[family], tmp_path / "adapter")


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5_moe", "mixtral"])
def test_the_rows_of_added_tokens_go_into_the_adapter_though_they_are_frozen(folders, family, tmp_path):
    base = ft.load(folders[family]).with_tokens([f"<{number}>" for number in range(32)])
    tuned = moved(ft.overlays.lora(base, 2))
    assert tuned.model.vocab > VOCAB
    ft.io.save_adapter(tmp_path / "adapter", tuned, str(folders[family]))
    assert_adapter_gives(logits(tuned), folders[family], tmp_path / "adapter")
    merged = ft.load(tmp_path / "adapter")
    assert all(torch.equal(merged.params[name], tuned.params[name]) for name in tuned.model.token_leaves)


def test_finetune_leaves_an_adapter_with_the_rows_of_a_new_template(cli, tmp_path):
    folder = published("lfm2", tmp_path / "base", eos_token_id=257)
    records = [{"prompt": f"{number}+1=", "completion": str(number + 1)} for number in range(9)]
    (tmp_path / "records.json").write_text(json.dumps(records))
    flags = "--lora-rank 8 --steps 2 --lr 1e-2 --no-keep-best"
    cli("finetune --model", folder, flags, "--data", tmp_path / "records.json", "--out", tmp_path / "run")
    assert "base_model.model.model.embed_tokens.weight" in load_file(tmp_path / "run/adapter/adapter_model.safetensors")
    assert_adapter_gives(logits(ft.load(tmp_path / "run")), folder, tmp_path / "run/adapter")


def peft_adapter(module, folder, **settings):
    from peft import LoraConfig, get_peft_model

    adapted = get_peft_model(module, LoraConfig(r=4, lora_alpha=7, **settings)).eval()
    for place, leaf in enumerate(leaf for leaf in adapted.parameters() if leaf.requires_grad):
        leaf.data += 0.1 * ft.random.normal(ft.random.key(place), leaf.shape)
    adapted.save_pretrained(folder)
    return adapted


EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


@pytest.mark.parametrize(
    "family, settings",
    [
        ("qwen3_5", {"target_modules": ["in_proj_b", "q_proj"], "use_rslora": True}),
        ("qwen3_5_moe", {"target_parameters": [*EXPERTS, "gate.weight"], "alpha_pattern": {"gate.weight": 3}}),
        ("gemma4", {"target_modules": r".*language_model.*(up_proj|embed_tokens_per_layer|model_projection)"}),
        ("lfm2", {"target_modules": ["w1", "lm_head"], "rank_pattern": {"w1": 2}, "alpha_pattern": {"w1": 3}}),
        ("lfm2", {"target_modules": "all-linear", "modules_to_save": ["embed_tokens", "operator_norm"]}),
        ("gpt_oss", {"target_modules": "all-linear", "target_parameters": EXPERTS, "bias": "all"}),
        ("granitemoehybrid", {"target_modules": ["in_proj"], "target_parameters": EXPERTS[:1]}),
        ("gpt2", {"fan_in_fan_out": True}),
    ],
)
def test_we_merge_pefts_adapter(folders, family, settings, tmp_path):
    adapted = peft_adapter(stock(folders[family]), tmp_path / "adapter", **settings)
    merged = ft.load(tmp_path / "adapter", wrap=True)
    assert_close(logits(merged), adapted(input_ids=IDS).logits, 1e-4)
    ft.save(tmp_path / "merged", merged)
    assert_close(stock(tmp_path / "merged")(input_ids=IDS).logits, logits(merged), 1e-4)


@pytest.mark.parametrize(
    "family, targets",
    [
        ("qwen3_5", ["proj", "qkv", "q_proj"]),
        ("gemma4", "all-linear"),
        ("ministral3", "all-linear"),
        ("gemma3", "all-linear"),
    ],
)
def test_an_adapter_of_the_tower_is_merged_too(folders, family, targets, tmp_path):
    load = AutoModelForImageTextToText.from_pretrained
    adapted = peft_adapter(load(folders[family]), tmp_path / "adapter", target_modules=targets)
    ft.save(tmp_path / "merged", ft.load(tmp_path / "adapter"))
    assert_close(load(tmp_path / "merged").state_dict(), adapted.merge_and_unload().state_dict(), 1e-5)


def rewrite(folder, change_tensors, **settings):
    file = folder / "adapter_model.safetensors"
    save_file({name: tensor.contiguous() for name, tensor in change_tensors(load_file(file)).items()}, file)
    (folder / "adapter_config.json").write_text(json.dumps(read_json(folder / "adapter_config.json") | settings))


def test_the_names_of_transformers_4_are_read(folders, tmp_path):
    adapted = peft_adapter(stock(folders["ministral3"]), tmp_path, target_modules=r".*language_model.*q_proj")

    def as_of_old(tensors):
        return {name.replace("model.language_model.", "language_model.model."): x for name, x in tensors.items()}

    rewrite(tmp_path, as_of_old)
    assert_close(logits(ft.load(tmp_path)), adapted(input_ids=IDS).logits, 1e-4)


@pytest.mark.parametrize("wrap", [False, True])
def test_an_adapter_with_a_layer_for_each_expert_is_read(folders, wrap, tmp_path):
    """The files of a Mixtral still have the layers that transformers 4 had, so the sum can be taken there."""
    weights = load_file(folders["mixtral"] / "model.safetensors")
    factors = {}
    for place, name in enumerate(name for name in weights if re.search(r"\.(w\d|gate)\.", name)):
        a = ft.random.normal(ft.random.key(2 * place), (4, weights[name].shape[1])) / 10
        b = ft.random.normal(ft.random.key(2 * place + 1), (len(weights[name]), 4)) / 10
        weights[name] = weights[name] + 7 / 4 * b @ a
        module = "base_model.model." + name.removesuffix(".weight")
        factors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    assert any("block_sparse_moe.experts.1.w3" in name for name in factors)
    save_file(weights, published(OTHERS["mixtral"], tmp_path / "sum") / "model.safetensors", {"format": "pt"})

    peft_adapter(stock(folders["mixtral"]), tmp_path / "adapter", target_modules=["q_proj"])
    rewrite(tmp_path / "adapter", lambda _: factors, target_modules=["w1", "w2", "w3", "gate"], peft_version=None)
    assert_close(logits(ft.load(tmp_path / "adapter", wrap=wrap)), stock(tmp_path / "sum")(IDS).logits, 1e-4)


@pytest.mark.parametrize(
    "family, old, new, settings, cause",
    [
        ("lfm2", "layers.1.", "layers.7.", {}, "the base has no model.layers.7"),
        ("lfm2", "", "", {"target_modules": ["w1"]}, "has factors for model.layers.0.conv.in_proj"),
        ("gpt_oss", "", "", {"peft_version": "0.19.0"}, "another layout"),
        ("granitemoehybrid", "", "", {"peft_version": "0.18.1"}, "another layout"),
    ],
)
def test_an_adapter_that_would_give_another_model_is_refused(folders, family, old, new, settings, cause, tmp_path):
    ft.io.save_adapter(tmp_path, ft.overlays.lora(ft.load(folders[family]), 2), "me/base")
    base = {"base_model_name_or_path": str(folders[family])}
    rewrite(tmp_path, lambda tensors: {name.replace(old, new): x for name, x in tensors.items()}, **base, **settings)
    with pytest.raises(ft.InputError, match=cause):
        ft.load(tmp_path)


def test_a_trained_leaf_that_an_adapter_cannot_hold_is_named(folders, tmp_path):
    tuned = ft.overlays.lora(ft.load(folders["lfm2"]), 2)
    tuned = replace(tuned, frozen=tuple(name for name in tuned.frozen if name != "blocks.1.ffn_norm.weight"))
    with pytest.raises(ft.InputError, match=r"also trains blocks\.1\.ffn_norm"):
        ft.io.save_adapter(tmp_path / "adapter", tuned, str(folders["lfm2"]))


def kinds(bundle, names):
    return {name.split(".", 2)[2] for name in ft.overlays.lora_matrices(bundle, names)}


@pytest.mark.parametrize(
    "family, names, expected",
    [
        ("lfm2", ["o", "gate_proj"], {"self_attn.out_proj", "feed_forward.w1"}),
        ("lfm2", ["out_proj", "w2"], {"self_attn.out_proj", "conv.out_proj", "feed_forward.w2"}),
        ("qwen3_5", ["q", "in_proj_qkv"], {"self_attn.q_proj", "linear_attn.in_proj_qkv"}),
        ("qwen3_5", ["blocks.0.*_z", "blocks.3.v"], {"linear_attn.in_proj_z", "self_attn.v_proj"}),
        ("granitemoehybrid", ["up"], {"shared_mlp.input_linear", "block_sparse_moe.experts.gate_up_proj"}),
        ("gpt2", ["k", "down"], {"attn.c_attn", "mlp.c_proj"}),
        ("mamba2", None, {"mixer.in_proj"}),
    ],
)
def test_matrices_have_short_names_and_their_own(folders, family, names, expected):
    assert kinds(ft.load(folders[family], wrap=True, weights="meta"), names) == expected


def test_a_wrong_matrix_is_refused_with_those_that_there_are(folders):
    with pytest.raises(ft.InputError, match=r"'\*\.w4'\. There are q, k, v, o, gate, up, down, conv\.in_proj"):
        ft.overlays.lora(ft.load(folders["lfm2"]), 2, matrices=["q", "w4"])
    chosen = ft.overlays.lora(ft.load(folders["mamba2"]), 2, matrices=["out_proj"])
    assert "PEFT refuses in a mamba2" in ft.io.adapter_obstacle(chosen)


@pytest.mark.parametrize("family, table", [("gemma4", "embed_tokens_per_layer.weight"), ("gpt2", "wpe.weight")])
def test_every_embedding_is_frozen_unless_it_is_asked_for(folders, family, table):
    base = ft.load(folders[family], wrap=True)
    embeddings = {"embed.weight", *(name for name in base.params if name.endswith(table))}
    assert len(embeddings) == 2
    assert set(trainable(LoraOptions(), base).frozen) - set(base.frozen) == embeddings
    tuned = trainable(LoraOptions(lora_rank=2, train_embeddings=True), base)
    assert base.params.keys() - set(tuned.frozen) == embeddings


def test_the_default_matrices_of_a_users_module_need_no_particular_names():
    module = torch.nn.Sequential(torch.nn.Embedding(16, 8), torch.nn.Linear(8, 8), torch.nn.Linear(8, 16))
    tuned = trainable(LoraOptions(lora_rank=2), ft.models.wrap(module))
    assert tuned.params.keys() - set(tuned.frozen) == {"1.lora_a", "1.lora_b", "2.lora_a", "2.lora_b"}
    assert "no class for its base, this Sequential" in ft.io.adapter_obstacle(tuned)
