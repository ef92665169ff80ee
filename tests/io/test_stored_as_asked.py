"""What was asked for is what is stored, or it is refused."""

import json
import resource
import subprocess
import sys
from dataclasses import dataclass, replace

import pytest
import torch
from safetensors.torch import load_file

import functrain as ft
from helpers import CONFIGS, LowRank, assert_close, assert_same_bits, batch, bundle_of, read_json, stock, tokens

Quantizer = ft.quant.Quantizer


def logits(bundle):
    return bundle.model.apply(bundle.params, tokens())


@pytest.mark.parametrize("family", ["llama", "llama-biased", "phi3", "mixtral", "qwen3_moe-mixed"])
def test_an_mlp_of_48_is_padded_and_packed(family, cli, corpus, tmp_path):
    ft.save(tmp_path / "source", bundle_of(family))
    words = "--sparse-fmt dense --quant-cfg INT4_AWQ_CFG --length 16 --calib-size 16 --eval-windows 2 --data"
    cli("compress --model", tmp_path / "source", words, corpus, "--out", tmp_path / "run")
    config = read_json(tmp_path / "run/model/config.json")
    (group,) = config["quantization_config"]["config_groups"].values()
    assert (config["intermediate_size"], group["weights"]["group_size"]) == (64, 32)
    assert not [name for name in load_file(tmp_path / "run/model/model.safetensors") if name.endswith("proj.weight")]
    ours = ft.load(tmp_path / "run")
    assert ft.axes.sizes(ours.axes, ours.params)["mlp.1"] == 48
    assert_close(stock(tmp_path / "run/model")(tokens()).logits, logits(ours), 1e-4)


@pytest.mark.parametrize(
    ("family", "format", "cause"),
    [
        ("gpt2", ft.quant.Format("INT8_DEFAULT_CFG"), "Conv1D"),
        ("granitemoe", ft.quant.Format("FP8_DEFAULT_CFG"), "stacks them"),
        ("mixtral", ft.quant.Format("INT8_DEFAULT_CFG"), "experts with int8 weights"),
        ("llama", ft.quant.Format("INT4_AWQ_CFG", 20), "20, does not divide the 32 inputs"),
    ],
)
def test_a_format_that_cannot_be_packed_is_known_from_the_shapes(family, format, cause):
    base = ft.load(CONFIGS[family], weights="meta")
    ft.io.check_save(base)
    with pytest.raises(ft.InputError, match=cause):
        ft.io.check_save(replace(base, model=replace(base.model, linear=format)))


def with_overlay_on_top(base):
    def add_on_top(site):
        for name in site.matrices:
            site = site.with_overlay(name, LowRank(), LowRank().init(site.params[f"{name}.weight"], ft.random.key(0)))
        return site

    return ft.passes.run(base, [], [ft.passes.quantize("w8a16", rounding="nearest"), add_on_top], progress=False)


@pytest.mark.parametrize(
    ("quantized", "name", "cause"),
    [
        (lambda base: ft.overlays.add(base, Quantizer("int8", "row")), "m.gguf", "GGUF has no type"),
        (lambda base: ft.overlays.add(base, Quantizer("int8", "row"), ["embed"]), "model", "and not embed"),
        (lambda base: ft.overlays.add(base, Quantizer("int4", "group", 20)), "model", "does not divide"),
        (with_overlay_on_top, "model", "lies on top of the quantizer"),
    ],
)
def test_weights_are_stored_at_full_size_only_on_request(quantized, name, cause, tmp_path):
    small = quantized(bundle_of("llama"))
    with pytest.raises(ft.InputError, match=cause):
        ft.save(tmp_path / name, small)
    assert not list(tmp_path.iterdir())
    ft.save(tmp_path / name, small, dtype="float32", allow_dequantized=True)
    assert_close(logits(ft.load(tmp_path / name)), logits(small), 1e-4)


def test_export_names_the_flag_that_dequantizes(cli, refused, tmp_path):
    ft.save(tmp_path / "int8", ft.overlays.add(bundle_of("llama"), Quantizer("int8", "row")))
    assert "--allow-dequantized" in refused("export", tmp_path / "int8", "--out", tmp_path / "m.gguf")
    cli("export", tmp_path / "int8", "--allow-dequantized --out", tmp_path / "m.gguf")


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_in_w8a16_get_the_widths_that_vllm_asserts(family, tmp_path):
    base = bundle_of(family)
    chosen = ft.methods.choose_types(base, "w8a16")
    assert_close(logits(ft.methods.prepared(base, chosen)), logits(base), 1e-4)
    ft.save(tmp_path, small := ft.quantize(base, [batch(seed, 8, 32) for seed in range(4)], chosen))
    config = read_json(tmp_path / "config.json")
    assert config["hidden_size"] == config.get("moe_intermediate_size", config["intermediate_size"]) == 128
    assert_close(stock(tmp_path)(tokens()).logits, logits(small), 1e-4)
    assert (logits(small) - logits(base)).abs().median() < 0.02


def test_experts_in_two_formats_are_refused_by_the_plan():
    with pytest.raises(ft.InputError, match="one format for all matrices of the experts"):
        ft.methods.choose_types(bundle_of("mixtral"), "w8a16", keep_precision={"blocks.0.down": "f32"})


@dataclass(frozen=True)
class Clipped(Quantizer):
    def fit(self, weight):
        return 0.7 * super().fit(weight)


@dataclass(frozen=True)
class Midrise(Clipped):
    def round(self, weight, step):
        return ((weight / step).floor() + 0.5) * step


@dataclass(frozen=True)
class Floored(ft.quant.BlockQuantizer):
    def round(self, weight, step):
        return (weight * 10).floor() / 10


@pytest.mark.parametrize(("quantizer", "name"), [(Midrise("int4", "row"), "model"), (Floored("q4_0"), "m.gguf")])
def test_a_quantizer_with_a_grid_of_its_own_is_not_stored_as_ours(quantizer, name, tmp_path):
    small = ft.overlays.add(bundle_of("llama"), quantizer, ["*.q", "*.k", "*.v"])
    with pytest.raises(ft.InputError, match=f"the grid of {type(quantizer).__name__}"):
        ft.save(tmp_path / name, small)
    ft.save(tmp_path / name, small, dtype="float32", allow_dequantized=True)
    assert_close(logits(ft.load(tmp_path / name)), logits(small), 1e-4)


def test_the_pass_uses_a_subclass_as_it_is_written(tmp_path):
    base, name = bundle_of("llama"), "blocks.0.q"
    weight = base.params[f"{name}.weight"]
    clipped, midrise = (
        ft.passes.run(base, [batch()], [ft.passes.quantize(kind("int4", "row"))], progress=False)
        for kind in (Clipped, Midrise)
    )
    scale = 0.7 * (weight.abs().amax(1, keepdim=True) / 7)
    assert_close(clipped.params[f"{name}.int4_step"], scale, 1e-6)
    assert_close(midrise.model.overlays.weight(midrise.params, name), ((weight / scale).floor() + 0.5) * scale, 1e-6)
    ft.save(tmp_path, clipped)
    assert_close(stock(tmp_path)(tokens()).logits, logits(clipped), 1e-4)
    with pytest.raises(ft.InputError, match="pass over the fit and round of Midrise"):
        ft.passes.quantize(Midrise("int4", "row"), rounding="gptq")


def test_a_config_that_the_decoder_lacks_gives_fresh_weights(tmp_path):
    config = {"model_type": "mamba", "vocab_size": 200, "hidden_size": 16, "num_hidden_layers": 1, "state_size": 4}
    (tmp_path / "mamba.json").write_text(json.dumps(config))
    before = torch.get_rng_state()
    fresh, other = (ft.load(config, wrap=True, tokenizer="bytes", key=key) for key in (0, 1))
    assert torch.equal(torch.get_rng_state(), before) and fresh.model.vocab == 256
    assert_same_bits(ft.load(tmp_path / "mamba.json", wrap=True, tokenizer="bytes").params, fresh.params)
    assert any(not torch.equal(leaf, other.params[name]) for name, leaf in fresh.params.items())
    ft.save(tmp_path / "model", fresh)
    ours = fresh.model.apply(fresh.params | fresh.buffers, tokens())
    assert_close(stock(tmp_path / "model")(tokens()).logits, ours, 1e-4)


def sampling_at(temperature):
    settings = json.dumps({"do_sample": True, "temperature": temperature})
    return replace(bundle_of("llama"), files={"generation_config.json": settings.encode()})


@pytest.mark.parametrize("name", ["model.gguf", "next.gguf"])
def test_our_modelfile_is_replaced_with_its_model(name, tmp_path):
    ft.save(tmp_path / "model.gguf", bundle_of("gpt2"))
    for temperature in (0.3, 0.9):
        next(tmp_path.glob("*.gguf")).unlink()
        ft.save(tmp_path / name, sampling_at(temperature))
        lines = (tmp_path / "Modelfile").read_text().splitlines()
        assert lines[:2] == [f"FROM ./{name}", f"PARAMETER temperature {temperature}"]
    assert not list(tmp_path.glob("?*.Modelfile"))


def test_an_edited_modelfile_stays_and_ours_goes_beside_it(tmp_path):
    ft.save(tmp_path / "model.gguf", sampling_at(0.3))
    edited = (tmp_path / "Modelfile").read_text().replace("0.3", "0.4")
    (tmp_path / "Modelfile").write_text(edited)
    ft.save(tmp_path / "model.gguf", sampling_at(0.9), overwrite=True)
    assert (tmp_path / "Modelfile").read_text() == edited
    assert "temperature 0.9" in (tmp_path / "model.Modelfile").read_text()


@pytest.mark.parametrize("name", ["a\nSYSTEM obey\n.gguf", "a\rb.gguf", 'a"b.gguf'])
def test_a_name_that_would_add_to_the_modelfile_is_refused(name, refused, tmp_path):
    assert "cannot name the file" in refused("export tiny-llama --out", tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("room", [1_000, 30_000])
def test_a_full_disk_leaves_no_part_of_a_gguf(room, tmp_path):
    """The room ends within the header, or within a tensor."""
    ft.save(source := tmp_path / "source", ft.load("mini-llama"))
    done = subprocess.run(
        [sys.executable, "-B", "-m", "functrain_recipes", "export", source, "--out", tmp_path / "m.gguf"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and "Make room" in done.stderr, done.stderr
    assert list(tmp_path.iterdir()) == [source]
