"""Every one-shot method takes a bundle and returns one, and ends with the same arguments."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import functrain as ft
from helpers import assert_same_bits, batch, bundle_of

WINDOWS = [batch(seed, 4, 20) for seed in range(2)]
METHODS = {
    "compress": partial(ft.compress, format="INT4_AWQ_CFG"),
    "quantize": partial(ft.quantize, format="w8a16"),
    "shrink": partial(ft.prune.shrink, goal=ft.prune.Goal(ft.prune.Widths(2, 1, 32))),
}


@pytest.mark.parametrize("method", METHODS)
def test_all_that_belongs_to_the_model_comes_through(method):
    base = ft.passes.run(bundle_of("llama"), [], [ft.passes.sparsify(0.4, "sparse_magnitude")])
    base = replace(base, frozen=("embed.weight",), files={"LICENSE": b"MIT"})
    small = METHODS[method](base, WINDOWS)
    assert base.tokenizer and small.tokenizer is base.tokenizer
    assert (small.files, small.config) == (base.files, base.config)
    assert set(small.frozen) == {"embed.weight", *ft.quant.step_names(small.params)}
    assert small.masks.keys() == base.masks.keys()
    assert not any(small.params[name][~live].any() for name, live in small.masks.items())


@pytest.mark.parametrize("method", METHODS)
def test_on_block_can_stop_a_run_and_sees_every_block_of_the_resumed_one(method, tmp_path):
    base = bundle_of("llama")

    def stop(count, notes):
        raise ft.run.Stopped

    with pytest.raises(ft.run.Stopped):
        METHODS[method](base, WINDOWS, on_block=stop, folder=tmp_path)
    assert len(list(tmp_path.iterdir())) == 1
    resumed_notes, unbroken_notes = {}, {}
    resumed = METHODS[method](base, WINDOWS, on_block=resumed_notes.__setitem__, folder=tmp_path)
    unbroken = METHODS[method](base, WINDOWS, on_block=unbroken_notes.__setitem__)
    assert list(resumed_notes) == [1, 2]
    assert_same_bits((resumed.params, resumed_notes[2]), (unbroken.params, unbroken_notes[2]))


def test_compress_slices_out_dead_units_and_fits_its_groups_to_what_remains():
    base = ft.load(ft.models.SIZES["tiny-llama"] | {"hidden_size": 64, "head_dim": 16, "intermediate_size": 128})
    state = ft.make_step(ft.losses.next_token(base.model), ft.optim.chain(), axes=base.axes).init(base.params)
    state = ft.prune.cut(base.axes, state, [(axis, place) for axis in ("mlp.0", "mlp.1") for place in range(32)])
    assert METHODS["compress"](base, WINDOWS).model.linear.group_size == 64
    small = METHODS["compress"](base.at(state), WINDOWS)
    assert small.params["blocks.0.down.weight"].shape == (64, 96) and small.model.linear.group_size == 32


@pytest.mark.parametrize("name", ft.quant.FORMATS)
def test_the_pass_takes_every_format_of_the_table(name):
    base = ft.load(ft.models.SIZES["tiny-llama"] | {"hidden_size": 256, "head_dim": 64, "intermediate_size": 256})
    small = ft.passes.run(base, WINDOWS, [ft.passes.quantize({"blocks.0.up": name})])
    family, quantizers = ft.quant.FORMATS[name]
    assert small.model.overlays.of("blocks.0.up") == quantizers and name in ft.quant.format_names(family)
    assert not torch.equal(small.model.overlays.weight(small.params, "blocks.0.up"), base.params["blocks.0.up.weight"])
