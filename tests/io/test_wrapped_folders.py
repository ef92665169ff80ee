"""The folders of transformers' own models, against transformers."""

import json
import logging
import math
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText, Gemma3Config, Gemma3ForConditionalGeneration
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import functrain as ft
import small_configs
from functrain._runtime.paged import Paged
from functrain.errors import InputError
from helpers import assert_close, assert_same_bits, read_json, tokens
from wrapped_families import FAMILIES, published, stock

WINDOWS = [ft.losses.token_batch(tokens(4, 17, seed=1))]
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("published")

    def folder(family):
        if not (root / family).exists():
            if family in FAMILIES:
                published(family, root / family)
            else:
                small_configs.runnable(family).save_pretrained(root / family)
        return root / family

    return folder


@pytest.fixture
def copy_of(folders, tmp_path):
    def copy(family, weights=lambda tensors: tensors, **config):
        folder = shutil.copytree(folders(family), tmp_path / "source")
        save_file(weights(tensors_in(folders(family))), folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(read_json(folder / "config.json") | config))
        return folder

    return copy


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype and torch.equal(found[name], tensor), name


@torch.no_grad()
def logits(bundle):
    return bundle.model.apply(bundle.params, tokens())


@torch.no_grad()
def stock_logits(folder):
    return stock(folder)(input_ids=tokens(), use_cache=False).logits


def rounded(bundle, format, **settings):
    chosen = ft.methods.choose_types(bundle, format, **settings)
    step = ft.passes.quantize(chosen.types, rounding="nearest")
    return ft.passes.run(ft.methods.prepared(bundle, chosen), WINDOWS, step, progress=False), chosen


@pytest.mark.parametrize("family", FAMILIES)
def test_a_folder_comes_back_in_its_own_names_with_its_tower(family, folders, tmp_path):
    bundle = ft.load(folders(family), paged=True)
    assert all(isinstance(leaf, Paged) for leaf in (bundle.params | bundle.carried).values() if leaf.ndim > 1)
    assert_close(logits(bundle), stock_logits(folders(family)), 1e-4)
    ft.save(tmp_path, bundle, shard_bytes=400_000)
    assert_same_tensors(tensors_in(tmp_path), tensors_in(folders(family)))
    assert read_json(tmp_path / "config.json") == read_json(folders(family) / "config.json")
    assert not (tmp_path / "functrain.source").exists()


def fused(tensors):
    """Qwen3.5 is published with its experts fused, though transformers saves them apart."""
    for first in [name for name in tensors if name.endswith("experts.0.gate_proj.weight")]:
        path = first.removesuffix(".0.gate_proj.weight")
        gate, up, down = (
            torch.stack([tensors.pop(f"{path}.{expert}.{matrix}_proj.weight") for expert in range(4)])
            for matrix in ("gate", "up", "down")
        )
        tensors |= {f"{path}.gate_up_proj": torch.cat([gate, up], 1), f"{path}.down_proj": down}
    return tensors


def without_trunk(tensors):
    return {name.removeprefix("model."): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(("family", "layout"), [("qwen3_5_moe", fused), ("lfm2", without_trunk)])
def test_another_layout_of_a_family_is_kept_even_by_a_checkpoint(family, layout, copy_of, folders, tmp_path):
    source = copy_of(family, layout)
    assert tensors_in(source).keys() != tensors_in(folders(family)).keys()
    bundle = ft.load(source)
    assert_same_bits(bundle.params, ft.load(folders(family)).params)
    state = ft.make_step(ft.losses.next_token(bundle.model), ft.optim.chain()).init(bundle.params)
    ft.io.save_checkpoint(tmp_path / "checkpoint", state, bundle=bundle)
    ft.save(tmp_path / "out", ft.io.load_checkpoint(tmp_path / "checkpoint").bundle)
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors_in(source))


def test_what_the_source_keeps_in_fp32_and_what_is_carried_keep_their_types(copy_of, tmp_path):
    def mixed(tensors):
        return {name: tensor if name.endswith("A_log") else tensor.bfloat16() for name, tensor in tensors.items()}

    source = copy_of("qwen3_5", mixed)
    (source / "preprocessor_config.json").write_text('{"patch_size": 4, "_name_or_path": "/home/me/model"}')
    bundle = ft.load(source)
    ft.save(tmp_path / "same", bundle)
    assert_same_tensors(tensors_in(tmp_path / "same"), tensors_in(source))
    assert read_json(tmp_path / "same/preprocessor_config.json") == {"patch_size": 4}

    ft.save(tmp_path / "half", bundle, dtype="float16")
    for name, tensor in tensors_in(tmp_path / "half").items():
        is_carried = name.startswith(("mtp.", "model.visual."))
        assert tensor.dtype == (torch.bfloat16 if is_carried else torch.float32 if "A_log" in name else torch.float16)


def test_an_infinite_limit_in_the_config_survives_an_export_and_a_checkpoint(copy_of, tmp_path):
    bundle = ft.load(copy_of("granitemoehybrid", time_step_limit=[0.0, math.inf]))
    state = ft.make_step(ft.losses.next_token(bundle.model), ft.optim.chain()).init(bundle.params)
    ft.io.save_checkpoint(tmp_path / "checkpoint", state, bundle=bundle)
    ft.save(tmp_path / "direct", bundle)
    ft.save(tmp_path / "resumed", ft.io.load_checkpoint(tmp_path / "checkpoint").bundle)
    for name in ("direct", "resumed"):
        assert list(AutoConfig.from_pretrained(tmp_path / name).time_step_limit) == [0.0, math.inf]


def test_a_module_in_memory_is_saved_as_transformers_saves_it(folders, tmp_path):
    ft.save(tmp_path, ft.models.wrap(stock(folders("ministral3"))))
    assert_same_tensors(tensors_in(tmp_path), tensors_in(folders("ministral3")))


NORM = "model.layers.3.ffn_norm.weight"


@pytest.mark.parametrize(
    ("weights", "config", "cause"),
    [
        (lambda tensors: {name: tensors[name] for name in tensors if name != NORM}, {}, f"lack {NORM}"),
        (lambda tensors: tensors | {NORM: torch.ones(3)}, {}, rf"{NORM} has shape \(3,\)"),
        (lambda tensors: tensors | {"score.weight": torch.ones(2, 64)}, {}, "hold score.weight"),
        (dict, {"num_hidden_layers": 3, "layer_types": ["conv", "conv", "full_attention"]}, "hold model.layers.3"),
        (dict, {"auto_map": {"AutoModelForCausalLM": "custom.Model"}}, "remote code"),
    ],
)
def test_weights_that_the_config_does_not_describe_are_refused(weights, config, cause, copy_of):
    with pytest.raises(InputError, match=cause):
        ft.load(copy_of("lfm2", weights, **config))


def test_a_missing_expert_is_refused(copy_of):
    source = copy_of(
        "qwen3_5_moe", lambda tensors: {name: x for name, x in tensors.items() if ".2.up_proj" not in name}
    )
    with pytest.raises(InputError, match="gate_up_proj"):
        ft.load(source)


def test_code_that_transformers_has_taken_in_is_no_remote_code(copy_of):
    ft.load(copy_of("lfm2", auto_map={"AutoModelForCausalLM": "modeling_lfm2.LFM2ForCausalLM"}))


def test_a_head_that_differs_from_a_tied_embedding_is_used(copy_of, tmp_path):
    source = copy_of("lfm2", lambda tensors: tensors | {"lm_head.weight": torch.randn(288, 64)})
    bundle = ft.load(source)
    ft.save(tmp_path / "out", bundle)
    assert not read_json(tmp_path / "out/config.json")["tie_word_embeddings"]
    assert_close(logits(bundle), stock_logits(source), 1e-4)
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors_in(source))


def test_a_prediction_layer_after_the_blocks_is_carried(copy_of, tmp_path):
    head = {"model.layers.4.eh_proj.weight": torch.randn(64, 128)}
    source = copy_of("deepseek_v3", lambda tensors: tensors | head, num_nextn_predict_layers=1)
    ft.save(tmp_path / "out", ft.load(source))
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors_in(source))


def test_a_prediction_layer_moves_up_when_blocks_are_cut(copy_of, tmp_path):
    head = {"model.layers.4.eh_proj.weight": torch.randn(64, 128)}
    base = ft.load(copy_of("deepseek_v3", lambda tensors: tensors | head, num_nextn_predict_layers=1))
    ft.save(tmp_path / "out", ft.prune.shrink(base, WINDOWS, ft.prune.Goal(layers=3), repair=False))
    assert torch.equal(ft.load(tmp_path / "out").carried["model.layers.3.eh_proj.weight"], *head.values())


@pytest.mark.parametrize("family", ["lfm2", pytest.param("qwen3_5_moe", marks=pytest.mark.slow)])
def test_a_cut_model_is_padded_to_whole_groups_and_packed(family, folders, tmp_path):
    base = ft.load(folders(family))
    kept = {axis: torch.arange(20 + 7 * place) for place, axis in enumerate(base.axes.of_kind("mlp")[:4])}
    cut = replace(base, params=ft.axes.take(base.axes, base.params, kept))
    small, chosen = rounded(cut, "w4a16")
    assert list(chosen.types) == base.model.in_blocks
    preset = ft.compress(cut, WINDOWS, method="dense", format="INT4_AWQ_CFG")
    for name, bundle in (("small", small), ("preset", preset)):
        ft.save(tmp_path / name, bundle)
        assert torch.equal(logits(ft.load(tmp_path / name)), logits(bundle))
        assert_close(stock_logits(tmp_path / name), logits(bundle), 1e-4)


def test_masks_and_frozen_leaves_come_back_and_a_pattern_is_found(folders, tmp_path):
    sparse = ft.compress(ft.load(folders("qwen3_5_moe")), WINDOWS, method="sparse_magnitude")
    ft.save(tmp_path, replace(sparse, frozen=("embed.weight",)))
    again = ft.load(tmp_path)
    assert again.frozen == ("embed.weight",)
    assert_same_bits(again.masks, sparse.masks)
    (tmp_path / "functrain.json").unlink()
    assert_same_bits(ft.load(tmp_path).masks, sparse.masks)


def test_masks_survive_between_the_decoder_and_its_wrapped_twin(tmp_path):
    def zeros(bundle):
        return sum(int((~mask).sum()) for mask in bundle.masks.values())

    for wrap in (False, True):
        sparse = ft.compress(ft.load("tiny-llama", wrap=wrap), WINDOWS, method="sparse_magnitude", pattern=0.3)
        ft.save(tmp_path / str(wrap), sparse)
        assert zeros(ft.load(tmp_path / str(wrap), wrap=not wrap)) == zeros(sparse) > 0


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_fresh_weights_and_shapes_follow_a_config(family, folders, tmp_path):
    config = shutil.copy(folders(family) / "config.json", tmp_path / "small.json")
    bundle = ft.load(config, vocab=320)
    assert logits(bundle).shape[-1] == 320
    shapes = ft.load(config, vocab=320, weights="meta").params
    assert {name: leaf.shape for name, leaf in shapes.items()} == {name: x.shape for name, x in bundle.params.items()}
    ft.save(tmp_path / "out", bundle)
    assert_close(stock_logits(tmp_path / "out"), logits(bundle), 1e-4)


def test_a_state_dict_gives_the_weights_and_their_masks(folders, tmp_path):
    module = stock(folders("lfm2"))
    mask = torch.rand(128, 64) < 0.5
    state = module.state_dict() | {"model.layers.0.feed_forward.w1._weight_mask": mask}
    torch.save({"model_state_dict": state, "modelopt_state": {}}, tmp_path / "in.pt")
    bundle = ft.load(FAMILIES["lfm2"], init_from=tmp_path / "in.pt")
    assert_same_bits(bundle.masks, {"blocks.0.feed_forward.w1.weight": mask})
    module.model.layers[0].feed_forward.w1.weight.data *= mask
    assert_close(logits(bundle), module(tokens()).logits, 1e-4)
    ft.io.save_modelopt(tmp_path / "out.pt", bundle, like=tmp_path / "in.pt")
    assert_same_tensors(torch.load(tmp_path / "out.pt")["model_state_dict"], state)


def test_mxfp4_is_read_as_transformers_reads_it(copy_of, tmp_path):
    expected = {}

    def in_mxfp4(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(118, 124, blocks.shape[:-1], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            expected[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return tensors

    ft.save(tmp_path / "out", ft.load(copy_of("gpt_oss", in_mxfp4, quantization_config={"quant_method": "mxfp4"})))
    assert_same_tensors({name: tensors_in(tmp_path / "out")[name] for name in expected}, expected)
    assert len(expected) == 8 and "quantization_config" not in read_json(tmp_path / "out/config.json")


@pytest.mark.parametrize("block", [None, [16, 16]])
def test_fp8_is_read_as_transformers_reads_it_in_the_tower_too(block, copy_of, tmp_path):
    expected = {}

    def in_fp8(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            codes = (100 * tensors[name]).to(torch.float8_e4m3fn)
            scales = torch.rand([size // 16 for size in codes.shape] if block else ()) / 100
            tensors |= {name: codes, f"{name}_scale_inv": scales}
            tensors[name.replace(".weight", ".activation_scale")] = torch.ones(())
            expected[name] = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
        return tensors

    source = copy_of("ministral3", in_fp8, quantization_config={"quant_method": "fp8", "weight_block_size": block})
    ft.save(tmp_path / "out", ft.load(source, paged=True))
    assert any("vision_tower" in name for name in expected)
    assert_same_tensors({name: tensors_in(tmp_path / "out")[name] for name in expected}, expected)
    stock(tmp_path / "out")


@pytest.mark.parametrize(
    ("family", "format", "keep_precision"),
    [
        *[(family, "w4a16", {}) for family in FAMILIES],
        *[pytest.param(family, "w4a16", {}, marks=pytest.mark.slow) for family in ("mamba", "olmo_hybrid")],
        pytest.param("qwen3_5_moe", "w8a16", {"*.experts.*": "w4a16"}, marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe", "w4a16", {"*.experts.*": "f32"}, marks=pytest.mark.slow),
        ("mixtral", "w4a16", {"*.gate": "f32", "*.down": "f32"}),
        ("falcon", "w4a16", {}),
        pytest.param("mamba", "w4a16", {"*.in_proj": "w8a16"}, marks=pytest.mark.slow),
        ("lfm2", "fp8-dynamic", {}),
        ("ministral3", "w8a8-dynamic", {}),
    ],
)
def test_a_packed_folder_gives_our_logits_in_transformers(family, format, keep_precision, folders, tmp_path):
    base = ft.load(folders(family))
    small, chosen = rounded(base, format, keep_precision=keep_precision)
    ft.save(tmp_path, small)
    tensors = tensors_in(tmp_path)
    assert sum(tensor.nbytes for name, tensor in tensors.items() if "weight_shape" not in name) == chosen.bytes
    assert_same_tensors({name: tensors[name] for name in base.carried}, ft.parallel.whole(base.carried))
    assert torch.equal(logits(ft.load(tmp_path)), logits(small))
    # Where inputs are rounded too, a difference in the last bit can change a code.
    assert_close(stock_logits(tmp_path), logits(small), 0.02 if "dynamic" in format else 1e-4)


@pytest.mark.slow
def test_a_packed_folder_loads_as_the_multimodal_model_too(folders, tmp_path):
    small, _ = rounded(ft.load(folders("qwen3_5_moe")), "w4a16")
    ft.save(tmp_path, small)
    module, report = AutoModelForImageTextToText.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"]
    assert_close(module(input_ids=tokens()).logits, logits(small), 1e-4)


def test_a_preset_of_model_optimizer_is_packed_or_refused(folders, tmp_path):
    small = ft.compress(ft.load(folders("lfm2")), WINDOWS, method="dense", format="INT4_AWQ_CFG")
    ft.save(tmp_path, small)
    assert_close(stock_logits(tmp_path), logits(small), 1e-4)
    shapes = ft.load(folders("gpt_oss"), weights="meta")
    with pytest.raises(InputError, match="stacks them"):
        ft.io.check_save(replace(shapes, model=shapes.model.with_linear(small.model.linear)))


def test_what_transformers_cannot_load_packed_is_named_before_any_work(folders, caplog):
    types = ft.methods.choose_types(ft.load(folders("gpt_oss"), weights="meta"), "w4a16").types
    assert types and not any("experts" in name for name in types)
    assert "experts.gate_up_proj, stay in full precision" in caplog.text
    for family, cause in (("llama4_text", "Llama4TextExperts"), ("openai-gpt", "Conv1D")):
        with pytest.raises(InputError, match=f"{family} model: .*{cause}"):
            ft.methods.choose_types(ft.load(folders(family), weights="meta"), "w4a16")


def test_gemma_3_keeps_its_tower_on_the_decoders_path_while_that_fits(tmp_path, caplog):
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = dict(ft.models.SIZES["tiny-gemma3"])
    config = Gemma3Config(text_config=text, vision_config=tower | {"image_size": 32}, mm_tokens_per_image=4)
    Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path / "source")
    base = ft.load(tmp_path / "source")
    assert isinstance(base.model, ft.models.Decoder)
    ft.save(tmp_path / "same", base)
    assert_same_tensors(tensors_in(tmp_path / "same"), tensors_in(tmp_path / "source"))

    with_two_types = rounded(base, "w4a16", keep_precision={"*.down": "w8a16"})[0]
    shallow = ft.prune.shrink(base, WINDOWS, ft.prune.Goal(layers=1), repair=False)
    for name, changed in (("packed", with_two_types), ("shallow", shallow)):
        ft.save(tmp_path / name, changed)
        assert isinstance(stock(tmp_path / name), Gemma3ForConditionalGeneration)
        assert_close(stock_logits(tmp_path / name), logits(changed), 1e-4)

    kept = {"residual": torch.arange(base.model.config.width - 8)}
    narrow = replace(base, params=ft.axes.take(base.axes, base.params, kept))
    with caplog.at_level(logging.WARNING, "functrain"):
        ft.save(tmp_path / "narrow", narrow)
    assert "no longer fits" in caplog.text
    assert read_json(tmp_path / "narrow/config.json")["model_type"] == "gemma3_text"
    assert_close(stock_logits(tmp_path / "narrow"), logits(narrow), 1e-4)


def test_a_prediction_head_beside_a_family_of_the_decoder_is_carried(copy_of, tmp_path):
    source = copy_of("qwen3", lambda tensors: tensors | {"mtp.fc.weight": torch.randn(8, 8).half()})
    bundle = ft.load(source)
    assert isinstance(bundle.model, ft.models.Decoder)
    ft.save(tmp_path / "out", bundle)
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors_in(source))
