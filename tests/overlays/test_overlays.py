"""Overlays, and law 8: what is saved computes what was in memory."""

from dataclasses import dataclass, replace

import pytest
import torch

import functrain as ft
from functrain.quant import Quantizer
from helpers import CONFIGS, FAMILIES, MIXTURES, LowRank, assert_close, batch, bundle_of, copy, read_json, stock, tokens


@dataclass(frozen=True)
class Clamped(ft.overlays.Overlay):
    limit: object = 0.1

    def weight(self, weight, own):
        return weight.clamp(-self.limit, self.limit)


class Shifted(ft.overlays.Overlay):
    def inputs(self, x, own):
        return x + 1


def logits(bundle):
    return bundle.model.apply(bundle.params, tokens())


def reloaded(bundle, folder, **settings):
    """From an export, and from a checkpoint."""
    ft.save(folder / "model", bundle, **settings)
    state = ft.make_step(ft.losses.next_token(bundle.model), ft.optim.chain()).init(bundle.params, masks=bundle.masks)
    ft.io.save_checkpoint(folder / "checkpoint", state, bundle=bundle)
    return ft.load(folder / "model"), ft.load_checkpoint(folder / "checkpoint").bundle


@pytest.mark.parametrize("family", FAMILIES)
def test_overlays_stack_under_a_quantizer_for_each_matrix(family, tmp_path):
    base, grids = bundle_of(family), {"*.down": Quantizer("int4", "group", 16), "*.o": Quantizer("fp8", "tensor")}
    found = ft.overlays.add(base, Quantizer("int8", "row"), ["embed", "*.up"])
    for glob, quantizer in grids.items():
        found = ft.overlays.add(found, quantizer, glob)
    found = ft.overlays.add(ft.overlays.add(found, LowRank(), ["*.down", "*.q", "embed"]), Clamped(0.3), ["*.down"])

    p, name = found.params, "blocks.1.down"
    dense = (p[f"{name}.weight"] + p[f"{name}.b"] @ p[f"{name}.a"]).clamp(-0.3, 0.3)
    scale = p[f"{name}.int4_step"].repeat_interleave(16, 1)
    assert_close(found.model.overlays.weight(p, name), (dense / scale).round().clamp(-8, 7) * scale, 1e-6)
    assert set(p) - set(found.frozen) == {name for name in p if name.endswith((".a", ".b"))}
    for again in (*reloaded(found, tmp_path, allow_dequantized=True), ft.overlays.fold(found)):
        assert_close(logits(again), logits(found), 1e-5)
    assert read_json(tmp_path / "model/functrain.json")["format"] == 2
    fused = family in ("gpt2", "phi3", "granitemoehybrid", *MIXTURES)
    assert ("quantization_config" in read_json(tmp_path / "model/config.json")) != fused
    if family in CONFIGS:
        assert_close(stock(tmp_path / "model")(tokens()).logits, logits(found), 1e-4)


def test_an_adapter_keeps_a_named_format_and_its_zeros(tmp_path):
    base = bundle_of("llama")
    small = ft.passes.run(base, [batch()], [ft.passes.sparsify(), ft.passes.quantize("INT4_AWQ_CFG")])
    tuned = ft.overlays.add(small, LowRank())
    assert ft.quant.format_of(tuned.model) == small.model.linear == ft.quant.Format("INT4_AWQ_CFG", 32)
    exported = reloaded(tuned, tmp_path)[0]
    assert exported.model.linear == small.model.linear and read_json(tmp_path / "model/functrain.json")["format"] == 1
    assert_close(logits(exported), logits(tuned), 1e-5)
    assert (logits(tuned) - logits(small)).abs().max() > 0.1


def test_one_scale_for_each_part_of_a_fused_tensor_goes_out_dequantized_only_if_allowed(tmp_path):
    found = ft.overlays.add(bundle_of("gpt_neox"), Quantizer("fp8", "tensor"))
    with pytest.raises(ft.InputError, match="one scale for all of"):
        ft.save(tmp_path, found)
    ft.save(tmp_path, found, allow_dequantized=True)
    assert_close(stock(tmp_path)(tokens()).logits, logits(found), 1e-4)


@pytest.mark.parametrize("family", ["qwen3", "gpt_neox"])
def test_the_laws_of_the_step_hold_with_overlays(family):
    base = ft.overlays.add(bundle_of(family, torch.float64), LowRank(), ["blocks.*", "embed"])
    base, data = ft.overlays.add(base, Quantizer("int8", "row"), ["*.up"]), batch()

    def step_at(lr, **settings):
        objective, optimizer = ft.losses.next_token(replace(base.model, remat=bool(settings))), ft.optim.sgd(lr)
        return ft.make_step(objective, optimizer, frozen=base.frozen, axes=base.axes, **settings)

    start = ft.prune.cut(base.axes, step_at(0.1).init(base.params), [("kv_heads.0", 1), ("rank.blocks.1.o", 0)])
    expected = step_at(0.1)(start, data)[0]
    assert_close(step_at(0.1, micro_batch_size=3)(copy(start), data, donate=True)[0], expected, 1e-8)
    swept = torch.func.vmap(lambda lr: step_at(lr)(start, data)[0].params)(torch.tensor([0.3, 0.1]).double())
    assert_close({name: leaf[1] for name, leaf in swept.items()}, expected.params, 1e-7)
    sliced = ft.prune.slice_dead(base.axes, expected)
    assert sliced.params["blocks.1.o.b"].shape[1] == 1 and len(sliced.params["blocks.0.v.b"]) < len(
        base.params["blocks.0.v.b"]
    )
    assert_close(logits(base.at(sliced)), logits(base.at(expected)))


def test_a_pass_cuts_an_overlay_along_and_will_not_refit_under_it():
    base = ft.overlays.add(bundle_of("llama", torch.float64), LowRank())
    method = [ft.passes.narrow({"group": 1, "mlp": 20})]
    found, expected = (ft.passes.run(start, [batch()], method) for start in (base, ft.overlays.fold(base)))
    assert found.params["blocks.0.o.a"].shape == (2, 16)
    assert_close(logits(found), logits(expected))
    with pytest.raises(ft.InputError, match=r"blocks\.0\.o, which has an overlay"):
        ft.passes.run(base, [batch()], [*method, ft.passes.refit(drift=False)])


@pytest.mark.parametrize(
    "change", [{"activation": "relu"}, {"eps": 0.1}, {"layers": 1}, {"rotary": ft.models.Rotary(50.0)}, {"window": 3}]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_8_a_changed_config_is_saved_in_a_folder_that_holds_it(family, change, tmp_path):
    base = bundle_of(family)
    changed = replace(base, model=ft.models.Decoder(replace(base.model.config, **change)))
    assert all(torch.equal(logits(again), logits(changed)) for again in reloaded(changed, tmp_path))
    if family == "llama":
        is_own = read_json(tmp_path / "model/config.json")["model_type"] == "functrain"
        assert is_own == (min(change) in ("rotary", "window"))


@pytest.mark.parametrize(
    "change, named",
    [
        (
            lambda b: replace(b, model=replace(b.model, linear=lambda p, n, x: 2 * ft.models.linear(p, n, x))),
            "own `linear`",
        ),
        (lambda b: ft.overlays.add(b, Shifted()), "Shifted.* changes the inputs of blocks.0.q"),
    ],
)
def test_8_what_no_file_can_hold_is_refused_before_any_work(change, named, tmp_path):
    found = change(bundle_of("llama"))
    step = ft.make_step(ft.losses.next_token(found.model), ft.optim.sgd(0.1))
    for save in (ft.save, ft.io.save_connectome)[: 1 if "Shifted" in named else 2]:
        with pytest.raises(ft.InputError, match=named):
            save(tmp_path / "model", found)
    with pytest.raises(ft.InputError, match=named):
        ft.fit(
            step, step.init(found.params), ft.data.from_batches([batch()]), steps=1, out=tmp_path / "run", bundle=found
        )
    assert not any(tmp_path.iterdir())


def test_8_a_checkpoint_refuses_fields_that_json_would_change_and_names_a_missing_class(tmp_path):
    with pytest.raises(ft.InputError, match="JSON cannot hold the fields of Clamped"):
        reloaded(ft.overlays.add(bundle_of("llama"), Clamped(torch.tensor(0.1))), tmp_path / "tensor")
    gone = type("Gone", (Clamped,), {})
    reloaded(ft.overlays.add(bundle_of("llama"), gone()), tmp_path)
    gone.__name__ = "Renamed"
    with pytest.raises(ft.InputError, match="overlays of the class Gone"):
        ft.load_checkpoint(tmp_path / "checkpoint")


def test_8_a_bias_that_the_config_lacks_and_an_overlay_that_fills_a_mask_are_refused(tmp_path):
    base = bundle_of("llama")
    with pytest.raises(ft.InputError, match=r"computes with blocks\.1\.o\.bias"):
        ft.save(tmp_path, replace(base, params=base.params | {"blocks.1.o.bias": torch.ones(32)}))
    sparse = ft.passes.run(base, [], [ft.passes.sparsify(0.5, "sparse_magnitude")])
    with pytest.raises(ft.InputError, match="fills in masked weights"):
        ft.save(tmp_path, ft.overlays.add(sparse, type("Filling", (LowRank,), {"keeps_zeros": False})()))


def test_an_overlay_on_top_of_a_quantizer_reaches_the_weights_that_round_to_zero(tmp_path):
    def lost(site):
        for name, own in zip(site.matrices, (site.aim - site.weight).split(site.heights), strict=True):
            site = site.with_overlay(name, LowRank(len(own)), {"a": own, "b": torch.eye(len(own))})
        return site

    base = bundle_of("llama")
    found = ft.passes.run(base, [batch()], [ft.passes.quantize(Quantizer("int4", "row"), rounding="nearest"), lost])
    with pytest.raises(ft.InputError, match="on top of the quantizer"):
        reloaded(found, tmp_path)
    assert_close(logits(reloaded(found, tmp_path, allow_dequantized=True)[0]), logits(base), 1e-4)


def test_a_leaf_of_the_users_is_not_taken_for_a_scale():
    base = bundle_of("llama")
    params = base.params | {"blocks.0.time_step": torch.ones(())}
    assert replace(base, params=params).frozen == ()
    assert replace(base, params=params, frozen=("blocks.0.time_step",)).frozen == ("blocks.0.time_step",)


@pytest.mark.parametrize(
    "overlay, matrices, message",
    [
        (LowRank(), ["q_proj"], "No matrix matches 'q_proj'"),
        (LowRank(), ["*.q"], "has a leaf called a already"),
        (Quantizer("int8", "input"), ["*.k"], "needs calibration"),
        (type("Undeclared", (LowRank,), {"axes": {"a": "rank in"}})(), ["*.k"], "declares the `axes`"),
    ],
)
def test_an_overlay_that_does_not_fit_is_refused(overlay, matrices, message):
    with pytest.raises(ft.InputError, match=message):
        ft.overlays.add(ft.overlays.add(bundle_of("llama"), LowRank(), ["*.q"]), overlay, matrices)
