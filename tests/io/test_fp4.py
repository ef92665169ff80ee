"""Folders of 4-bit floats are held against compressed-tensors and transformers."""

from dataclasses import replace
from fnmatch import fnmatchcase

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

import functrain as ft
import wrapped_families
from helpers import CONFIGS, batch, bundle_of, stock, tokens

FORMATS = ["nvfp4", "mxfp4"]
WINDOWS = [batch(seed) for seed in range(2)]
LLAMA = CONFIGS["llama"] | {"num_hidden_layers": 1}
MODULES = {"q": "self_attn.q_proj", "k": "self_attn.k_proj", "v": "self_attn.v_proj", "down": "mlp.down_proj"}


def compressor(format):
    scheme = preset_name_to_scheme(f"{format}a16", ["Linear"])
    return BaseCompressor.get_value_from_registry(f"{format}-pack-quantized"), scheme


def members(tensors, module):
    return {name.removeprefix(f"{module}."): value for name, value in tensors.items() if name.startswith(f"{module}.")}


def assert_transformers_computes(small, folder, load=stock):
    # transformers leaves experts in bfloat16, which holds their weights exactly, and refuses the model's own `float`.
    module = torch.nn.Module.float(load(folder, dtype=torch.float32))
    expected = small.model.apply(small.params, tokens())
    torch.testing.assert_close(module(tokens()).logits, expected, rtol=0, atol=3e-5)


@pytest.mark.parametrize("format", FORMATS)
def test_compressed_tensors_unpacks_our_bytes_to_our_weights(format, tmp_path):
    base = bundle_of(LLAMA)
    base.params["blocks.0.k.weight"] *= 40  # Alone, it would have another global scale than q and v.
    base.params["blocks.0.v.weight"][3] = 0
    small = ft.quantize(base, WINDOWS, format)
    ft.save(tmp_path / "small", small)
    tensors, ours = load_file(tmp_path / "small/model.safetensors"), ft.quant.rounded(small.model, small.params)
    unpacker, scheme = compressor(format)
    for name, module in MODULES.items():
        stored = members(tensors, f"model.layers.0.{module}")
        assert stored.keys() == set(unpacker.compression_param_names(scheme))
        assert stored["weight_scale"].dtype == scheme.weights.scale_dtype
        assert torch.equal(unpacker.decompress(stored, scheme)["weight"].float(), ours[f"blocks.0.{name}.weight"])
    for fused in ("self_attn.[qkv]_proj", "mlp.[gu]*_proj"):
        shared = {float(value) for name, value in tensors.items() if fnmatchcase(name, f"*{fused}.weight_global_scale")}
        assert len(shared) == (format == "nvfp4")
    assert_transformers_computes(small, tmp_path / "small")

    size = sum(tensor.nbytes for name, tensor in tensors.items() if not name.endswith("global_scale"))
    assert size == ft.methods.choose_types(base, format).bytes
    again = ft.load(tmp_path / "small")
    assert again.params.keys() == small.params.keys() and not (tmp_path / "small/functrain.steps").exists()
    assert all(torch.equal(leaf, small.params[name]) for name, leaf in again.params.items())


@pytest.mark.parametrize("format", FORMATS)
def test_a_folder_that_compressed_tensors_packed_is_read(format, tmp_path):
    base = bundle_of(LLAMA | {"intermediate_size": 64})
    ft.save(tmp_path / "small", ft.passes.run(base, [], [ft.passes.quantize(format, rounding="nearest")]))
    (tmp_path / "small/functrain.json").unlink()
    packer, scheme = compressor(format)
    weight = base.params["blocks.0.down.weight"]
    low, high = weight.unflatten(1, (-1, scheme.weights.group_size)).aminmax(dim=2)
    module = {"weight_global_scale": generate_gparam(*weight.aminmax())} if format == "nvfp4" else {}
    scale, _ = calculate_qparams(low, high, scheme.weights, module.get("weight_global_scale"))
    module = packer.compress(module | {"weight": weight, "weight_scale": scale}, scheme)
    file = tmp_path / "small/model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(tensors | {f"model.layers.0.mlp.down_proj.{name}": value for name, value in module.items()}, file)

    loaded = ft.load(tmp_path / "small").params["blocks.0.down.weight"]
    assert torch.equal(loaded.bfloat16(), packer.decompress(module, scheme)["weight"])
    grid = ft.quant.FORMATS[format].quantizers[0]
    assert (grid.round(weight, grid.fit(weight)) - weight).norm() <= (loaded - weight).norm()


@pytest.mark.parametrize("format", FORMATS)
def test_a_sparse_model_with_uneven_layers_keeps_its_zeros(format, tmp_path):
    base = bundle_of(CONFIGS["llama"] | {"intermediate_size": 64})
    base = replace(base, params=ft.axes.take(base.axes, base.params, {"mlp.0": torch.arange(32)}))
    small = ft.passes.run(base, WINDOWS, [ft.passes.sparsify("2:4"), ft.passes.quantize(format)])
    ft.save(tmp_path / "small", small)
    again = ft.load(tmp_path / "small")
    assert again.params["blocks.0.up.weight"].shape == (32, 32)
    assert len(again.masks) == 14 and not any(again.params[name][~live].any() for name, live in again.masks.items())
    assert_transformers_computes(small, tmp_path / "small")


@pytest.mark.slow
@pytest.mark.parametrize(("family", "format"), [("qwen3_5", "nvfp4"), ("qwen3_5_moe", "mxfp4")])
def test_a_wrapped_model_is_packed(family, format, tmp_path):
    small = ft.quantize(ft.load(wrapped_families.published(family, tmp_path / "base")), WINDOWS, format)
    ft.save(tmp_path / "small", small)
    assert_transformers_computes(small, tmp_path / "small", wrapped_families.stock)
    again = ft.load(tmp_path / "small")
    assert all(torch.equal(leaf, again.params[name]) for name, leaf in small.params.items())


def test_experts_take_mxfp4_and_are_refused_nvfp4(tmp_path):
    base = bundle_of(CONFIGS["mixtral"] | {"num_hidden_layers": 1})
    with pytest.raises(ft.InputError, match=r"experts in nvfp4 without their global scales. Use mxfp4"):
        ft.methods.choose_types(base, "nvfp4")
    small = ft.quantize(base, WINDOWS, "mxfp4")
    ft.save(tmp_path / "whole", small)
    assert_transformers_computes(small, tmp_path / "whole")
    small = ft.quantize(base, WINDOWS, "nvfp4", keep_precision={"*.gate": "mxfp4", "*.down": "mxfp4"})
    ft.save(tmp_path / "small", small, dtype="bfloat16")
    module = stock(tmp_path / "small")
    module(tokens())  # This unpacks the weights, and bfloat16 holds them exactly.
    layer = module.model.layers[0]
    assert torch.equal(layer.self_attn.q_proj.weight.float(), small.params["blocks.0.q.weight"])
    assert torch.equal(layer.mlp.experts.down_proj.float().flatten(0, 1), small.params["blocks.0.down.weight"])


def test_a_width_that_cannot_be_padded_is_refused_with_the_formats_that_fit():
    with pytest.raises(ft.InputError, match=r"rows of 48, and mxfp4 needs a multiple of 32. It can take: .*, nvfp4\.$"):
        ft.methods.choose_types(ft.load(LLAMA | {"hidden_size": 48}, weights="shapes"), "mxfp4")


def test_scales_that_no_one_global_scale_serves_are_refused(tmp_path):
    base = bundle_of(LLAMA)
    base.params["blocks.0.k.weight"] *= 1e5
    small = ft.overlays.add(base, ft.quant.FORMATS["nvfp4"].quantizers[0], ["*.q", "*.k", "*.v"])
    with pytest.raises(ft.InputError, match="vLLM needs one global scale"):
        ft.save(tmp_path / "small", small)
