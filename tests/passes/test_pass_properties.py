"""Laws of passes, GGUF files and adapters that hold for any shapes, types and stops."""

import tempfile
from dataclasses import replace
from itertools import islice
from pathlib import Path

import gguf
import torch
from hypothesis import given
from hypothesis import strategies as st

import functrain as ft
from helpers import CONFIGS, assert_close, assert_same_bits, batch, bundle_of, tokens
from strategies import SEEDS, configs, examples

WINDOWS = [batch(seed, 2, 15) for seed in range(2)]
TYPES = st.sampled_from(["q8_0", "q5_0", "q4_0", "iq4_nl"])


def logits(bundle):
    return bundle.model.apply(bundle.params, tokens(2, 9))


@st.composite
def uneven(draw):
    """A model that llama.cpp takes, with an MLP of any width in each layer."""
    family = draw(st.sampled_from(["llama", "llama3-untied", "qwen2", "qwen3", "gpt2", "gpt_neox", "granitemoe"]))
    base = bundle_of(family)
    sizes = ft.axes.sizes(base.axes, base.params)
    kept = {axis: torch.arange(draw(st.integers(1, sizes[axis]))) for axis in ("mlp.0", "mlp.1")}
    return replace(base, params=ft.axes.take(base.axes, base.params, kept))


@examples(12)
@given(
    configs(), st.sampled_from(["2:4", 0.3]), st.sampled_from([None, "w8a16"]), st.sets(st.integers(1, 3), min_size=1)
)
def test_passes_that_stop_after_any_blocks_give_the_bits_of_an_unbroken_run(config, pattern, format, stops):
    base = bundle_of(config)
    method = [ft.passes.refit(), ft.passes.sparsify(pattern), *[ft.passes.quantize(format)] * bool(format)]
    unbroken = ft.passes.run(base, WINDOWS, method, progress=False)
    with tempfile.TemporaryDirectory() as folder:
        for stop in sorted(stops):
            list(islice(ft.passes.by_block(base, WINDOWS, method, folder=folder, progress=False), stop))
        resumed = ft.passes.run(base, WINDOWS, method, folder=folder, progress=False)
    assert unbroken.masks
    assert_same_bits((resumed.params, resumed.masks), (unbroken.params, unbroken.masks))


@examples(12)
@given(uneven(), TYPES, TYPES)
def test_a_gguf_file_has_its_planned_size_and_computes_what_was_in_memory(base, type, of_down):
    plan = ft.methods.choose_types(base, type, keep_precision={"*.down": of_down})
    small = ft.quantize(base, WINDOWS, plan)
    with tempfile.TemporaryDirectory() as folder:
        ft.save(file := Path(folder, "m.gguf"), small)
        stored = {
            x.tensor_type.name.lower() for x in gguf.GGUFReader(file).tensors if "down" in x.name and len(x.shape) > 1
        }
        assert file.stat().st_size == plan.bytes and stored == {of_down}
        assert_close(logits(ft.load(file)), logits(small), 2e-2)


@examples(12)
@given(uneven(), st.floats(0, 1))
def test_a_size_that_was_asked_for_is_never_exceeded(base, share):
    least, most = (ft.methods.choose_types(base, name, keep_precision={"*": name}).bytes for name in ("q4_0", "q8_0"))
    limit = round(least + share * (most - least))
    with tempfile.TemporaryDirectory() as folder:
        ft.save(file := Path(folder, "m.gguf"), ft.quantize(base, WINDOWS, max_size=limit))
        assert least <= file.stat().st_size <= limit


@examples(20)
@given(
    st.sampled_from(sorted(CONFIGS)), st.integers(1, 5), st.floats(0.5, 16), SEEDS,
    st.sets(st.sampled_from(["*.q", "*.v", "blocks.0.o", "*.up", "blocks.1.down"]), min_size=1),
)  # fmt: skip
def test_any_adapter_is_its_formula_and_comes_back_from_its_folder(family, rank, alpha, seed, matrices):
    with tempfile.TemporaryDirectory() as folder:
        ft.save(f"{folder}/base", bundle_of(family))
        base, generator = ft.load(f"{folder}/base"), torch.Generator().manual_seed(seed)
        start = ft.overlays.lora(base, rank, alpha=alpha, matrices=sorted(matrices))
        new = {
            k: torch.randn(x.shape, generator=generator) / 20 for k, x in start.params.items() if k not in base.params
        }
        tuned = replace(start, params=start.params | new)
        ft.io.save_adapter(f"{folder}/adapter", tuned, f"{folder}/base")
        assert_close(logits(ft.load(f"{folder}/adapter")), logits(tuned), 1e-4)
    if not base.model.routers:
        merged = dict(base.params)
        for name in (name.removesuffix(".lora_a") for name in new if name.endswith(".lora_a")):
            merged[f"{name}.weight"] = (
                merged[f"{name}.weight"] + alpha / rank * new[f"{name}.lora_b"] @ new[f"{name}.lora_a"]
            )
        assert_close(logits(tuned), logits(replace(base, params=merged)), 1e-4)
    assert not torch.allclose(logits(tuned), logits(base), atol=1e-5)
