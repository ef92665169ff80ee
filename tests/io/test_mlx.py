"""MLX folders are held against `mlx` and `mlx-lm`, which `make .mlx` installs in an environment of their own."""

import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import functrain as ft
import wrapped_families
from functrain.io._quantized.mlx_settings import for_mlx
from helpers import CONFIGS, batch, bundle_of, tokens

PYTHON = Path(os.environ.get("MLX_ENVIRONMENT") or Path(__file__).parents[2] / ".mlx") / "bin/python"
needs_mlx = pytest.mark.skipif(not PYTHON.exists() and "CI" not in os.environ, reason="needs mlx-lm: make .mlx")

LLAMA = CONFIGS["llama"] | {"hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 1}
WINDOWS = [batch(seed) for seed in range(2)]
DECODERS = {
    name: CONFIGS[name] | {"sliding_window": None} if name in ("mistral", "phi3", "mixtral") else CONFIGS[name]
    for name in [
        *["llama3-untied", "llama-biased", "mistral", "qwen2-yarn", "qwen3", "gemma3_text", "phi3", "olmo2", "smollm3"],
        *["granite", "granitemoehybrid", "granite4-nope", "mixtral", "qwen3_moe-mixed", "granitemoe"],
    ]
}
# mlx-lm rounds the root of the width to bfloat16.
DECODERS["gemma3_text"] = DECODERS["gemma3_text"] | {"hidden_size": 64}
WRAPPED = dict(wrapped_families.FAMILIES)
WRAPPED["gpt_oss"] = WRAPPED["gpt_oss"] | {
    "rope_parameters": WRAPPED["gpt_oss"]["rope_parameters"] | {"truncate": True}
}


def mlx(*arguments):
    done = subprocess.run(
        [PYTHON, Path(__file__).parents[1] / "run_mlx.py", *arguments], capture_output=True, text=True
    )
    assert not done.returncode, done.stderr[-3000:]


def assert_mlx_computes(bundle, folder):
    results = load_file(f"{folder}.safetensors")
    logits = bundle.model.apply(bundle.params, results["tokens"].long())
    torch.testing.assert_close(results["logits"], logits, rtol=0, atol=3e-5, msg=lambda text: f"{folder}: {text}")
    return results


def assert_loads_as_it_was(bundle, folder, **options):
    again = ft.load(folder, **options)
    assert again.model.overlaid(again.params) == bundle.model.overlaid(bundle.params)
    for name in bundle.model.overlaid(bundle.params):
        assert torch.equal(again.params[f"{name}.weight"], bundle.model.overlays.weight(bundle.params, name))
        assert torch.equal(again.params[f"{name}.grid_step"], bundle.params[f"{name}.grid_step"])
    return again


def rounded_to_nearest(base, **options):
    chosen = ft.methods.choose_types(base, "mlx-4", **options)
    prepared = ft.methods.prepared(base, chosen)
    grids = {name: prepared.model.overlays.of(name)[0] for name in chosen.types}
    scales = {f"{name}.grid_step": grid.fit(prepared.params[f"{name}.weight"]) for name, grid in grids.items()}
    return replace(prepared, params=prepared.params | scales), chosen


@needs_mlx
def test_mlx_unpacks_each_width_to_our_weights_and_runs_it(tmp_path):
    base = bundle_of(LLAMA)
    base = replace(base, params=ft.tree.map(lambda leaf: leaf.bfloat16().float(), base.params))
    models = {}
    for format, dtype in zip(ft.quant.format_names("mlx"), ["float32", "bfloat16", "float16"] * 2, strict=True):
        models[format] = ft.quantize(replace(base, stored_dtype=dtype), WINDOWS, format)
        ft.save(tmp_path / format, models[format])
    assert list(models) == ["mlx-2", "mlx-3", "mlx-4", "mlx-5", "mlx-6", "mlx-8"]
    mlx("run", *tmp_path.iterdir())

    for format, small in models.items():
        unpacked = assert_mlx_computes(small, tmp_path / format)
        ours = ft.quant.rounded(small.model, small.params)
        for name, module in {"embed": "model.embed_tokens", "blocks.0.down": "model.layers.0.mlp.down_proj"}.items():
            assert torch.equal(unpacked[module], ours[f"{name}.weight"])
        assert len(unpacked) == 2 + 8 and ours["blocks.0.down.weight"].shape[1] == 128
        assert assert_loads_as_it_was(small, tmp_path / format).stored_dtype == small.stored_dtype
        config = json.loads((tmp_path / format / "config.json").read_text())
        assert config["quantization"] == {"group_size": 64, "bits": int(format[-1]), "mode": "affine"}
        with safe_open(tmp_path / format / "model.safetensors", "pt") as file:
            assert file.metadata() == {"format": "mlx"}
            assert file.get_tensor("model.embed_tokens.scales").dtype == getattr(torch, small.stored_dtype)
        assert not (tmp_path / format / "functrain.steps").exists()


@pytest.mark.slow
@needs_mlx
def test_mlx_lm_computes_every_family_that_we_write(tmp_path):
    bases = {name: bundle_of(config) for name, config in DECODERS.items()}
    for name, config in WRAPPED.items():
        bases[f"wrapped-{name}"] = ft.load(wrapped_families.published(config, tmp_path / f"source-{name}"))
    models = {}
    for name, base in bases.items():
        kept = {"embed": "mlx-8", base.model.in_blocks[-1]: "mlx-3", base.model.in_blocks[0]: "f32"}
        models[name], chosen = rounded_to_nearest(base, keep_precision=kept)
        ft.save(tmp_path / name, models[name])
        assert (
            sum(tensor.nbytes for tensor in load_file(tmp_path / name / "model.safetensors").values()) == chosen.bytes
        )
        assert_loads_as_it_was(models[name], tmp_path / name)
    mlx("run", *(tmp_path / name for name in models))
    for name, small in models.items():
        assert_mlx_computes(small, tmp_path / name)


@pytest.mark.slow
@needs_mlx
def test_we_compute_the_folders_of_mlx_lms_converter(tmp_path):
    wide = {"hidden_size": 64, "intermediate_size": 64, "sliding_window": None}
    configs = {name: WRAPPED[name] for name in ("qwen3_5", "granitemoehybrid")}
    configs |= {name: CONFIGS[name] | wide for name in ("llama", "mixtral")}
    cases = dict.fromkeys(configs, "affine") | {"mixtral": "mxfp4", "llama": "nvfp4"}
    arguments = []
    for name, mode in cases.items():
        source = wrapped_families.published(configs[name], tmp_path / f"source-{name}")
        # The converter needs the older names of the settings, which published configs have.
        config, _ = for_mlx(json.loads((source / "config.json").read_text()))
        (source / "config.json").write_text(json.dumps(config))
        arguments += [source, mode, tmp_path / name]
    mlx("convert", *arguments)
    for name in cases:
        theirs = ft.load(tmp_path / name)
        assert not ft.quant.step_names(theirs.params)
        assert_mlx_computes(theirs, tmp_path / name)


def test_the_command_writes_a_folder_that_is_compared_and_tuned(tmp_path, cli, corpus):
    ft.save(tmp_path / "base", bundle_of(LLAMA))
    data = f"--data {corpus} --length 16"
    cli(f"quantize --model {tmp_path / 'base'} --format MLX-4 {data} --calib-size 4 --out {tmp_path / 'small'}")
    cli(f"compare {tmp_path / 'base'} {tmp_path / 'small'} {data}")
    cli(f"finetune --model {tmp_path / 'small'} {data} --steps 4 --lr 0.01 --out {tmp_path / 'tuned'}")
    before, after = (load_file(tmp_path / run / "model/model.safetensors") for run in ("small", "tuned"))
    module = "model.layers.0.mlp.up_proj"
    assert after[f"{module}.weight"].dtype == torch.uint32
    assert not torch.equal(before[f"{module}.weight"], after[f"{module}.weight"])
    assert torch.equal(before[f"{module}.scales"], after[f"{module}.scales"])
    assert "library_name: mlx" in (tmp_path / "tuned/model/README.md").read_text()
    summary = json.loads((tmp_path / "small/summary.json").read_text())
    assert 0 < summary["kl"] < 0.2


def test_an_mlx_folder_is_paged_and_is_dequantized_on_request(tmp_path):
    small, _ = rounded_to_nearest(bundle_of(DECODERS["mixtral"]))
    ft.save(tmp_path / "small", small)
    expected = small.model.apply(small.params, tokens())
    paged = ft.load(tmp_path / "small", paged=True)
    ft.save(tmp_path / "again", paged)
    assert_loads_as_it_was(small, tmp_path / "again")
    (tmp_path / "small/functrain.json").unlink()
    plain = ft.load(tmp_path / "small")
    assert not ft.quant.step_names(plain.params) and "quantization" not in plain.config
    torch.testing.assert_close(plain.model.apply(plain.params, tokens()), expected)


@pytest.mark.parametrize(
    ("config", "format", "message"),
    [
        (LLAMA, "mlx-7", "No format is called 'mlx-7'.*mlx-6, mlx-8"),
        (LLAMA | {"hidden_size": 48}, "mlx-4", "rows of 48, and mlx-4 needs a multiple of 32. It can take: .*nvfp4"),
        (CONFIGS["gpt2"], "mlx-4", "and not of gpt2"),
        (CONFIGS["mistral"], "mlx-4", "would not compute the sliding window"),
        (CONFIGS["phi3-long"], "mlx-4", "would not compute the RoPE scaling longrope"),
        (CONFIGS["llama-yarn"], "mlx-4", "would not compute the settings of YaRN"),
        (CONFIGS["qwen2"] | {"head_dim": 16}, "mlx-4", "heads that do not fill the width"),
        (LLAMA | {"hidden_act": "relu"}, "mlx-4", "would not compute the activation relu"),
    ],
)
def test_what_mlx_cannot_hold_is_refused_from_the_shapes_alone(config, format, message):
    with pytest.raises(ft.InputError, match=message):
        ft.methods.choose_types(ft.load(config, weights="shapes"), format)


def test_a_sparse_model_is_refused(tmp_path):
    sparse = ft.passes.run(bundle_of(LLAMA), [], [ft.passes.sparsify("2:4", "sparse_magnitude")])
    with pytest.raises(ft.InputError, match=r"is sparse, and mlx-4 has no exact zero. It can take: w4a16"):
        ft.methods.choose_types(sparse, "mlx-4")
    with pytest.raises(ft.InputError, match="is sparse, and mlx-4 has no exact zero"):
        ft.save(tmp_path, ft.overlays.add(sparse, ft.quant.FORMATS["mlx-4"].quantizers[0], ["*.q"]))


def test_a_damaged_or_unknown_folder_is_refused(tmp_path):
    ft.save(tmp_path / "small", rounded_to_nearest(bundle_of(LLAMA))[0])
    file, config_file = tmp_path / "small/model.safetensors", tmp_path / "small/config.json"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    del tensors["model.embed_tokens.biases"]
    save_file(tensors, file)
    with pytest.raises(ft.InputError, match=r"embed_tokens\.weight do not fit together"):
        ft.load(tmp_path / "small")
    config_file.write_text(config_file.read_text().replace("affine", "mxfp8"))
    with pytest.raises(ft.InputError, match="in the mode mxfp8"):
        ft.load(tmp_path / "small")
