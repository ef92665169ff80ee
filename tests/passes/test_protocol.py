"""A model that is no `Decoder` goes through passes, overlays, evaluation and checkpoints."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

import functrain as ft
from functrain import passes
from helpers import assert_close, assert_same_bits, batch, bundle_of, copy, tokens
from own_models import GatedConv, gated_conv

WINDOWS = [batch(seed, 4, 24) for seed in range(3)]
INT4 = ft.quant.Format("INT4_AWQ_CFG", 16)
METHOD = [passes.refit(), passes.sparsify("2:4"), passes.quantize(INT4, rounding="gptq")]


@pytest.fixture(scope="module")
def base():
    return gated_conv()


def logits(bundle):
    return bundle.model.apply(bundle.params, tokens())


def kl(base, other):
    return ft.evaluate.Reference(base.model, base.params, WINDOWS).compared(other.model, other.params)["kl"]


def trained(bundle, steps=5):
    objective = ft.losses.next_token(bundle.model)
    step = ft.make_step(objective, ft.optim.adamw(1e-2), axes=bundle.axes, frozen=bundle.frozen)
    state = step.init(copy(bundle.params), masks=bundle.masks)
    for _ in range(steps):
        state, _ = step(state, WINDOWS[0])
    return state


def test_perplexity_is_that_of_its_logits(base):
    window = WINDOWS[0]
    losses = functional.cross_entropy(
        base.model.apply(base.params, window["inputs"]).mT, window["targets"], reduction="none"
    )
    expected = (losses * window["weights"]).sum() / window["weights"].sum()
    assert ft.evaluate.perplexity(base.model, base.params, [window])["loss"] == pytest.approx(float(expected))
    assert kl(base, base) == 0


def test_the_built_in_passes_sparsify_scale_and_quantize_it(base):
    small = passes.run(base, WINDOWS, METHOD)
    assert small.model == replace(base.model, linear=INT4)
    for name in base.model.in_blocks:
        assert (small.masks[f"{name}.weight"].unflatten(1, (-1, 4)).sum(2) == 2).all()
    assert not torch.equal(small.params["layer0/norm.weight"], base.params["layer0/norm.weight"])
    plain = passes.run(base, WINDOWS, [passes.sparsify("2:4", "sparse_magnitude"), passes.quantize(INT4)])
    assert kl(base, small) < 0.8 * kl(base, plain)


def test_the_targets_of_an_unchanged_model_are_its_own_outputs(base):
    def check(site):
        assert_close(site.statistics.cross, site.weight @ site.statistics.gram, 1e-3)
        return site

    passes.run(base, WINDOWS, passes.Pass(check, ["gram", "source"]))


def test_channel_scales_fold_without_changing_the_function(base):
    smoothed = passes.run(base, WINDOWS, passes.quantize("INT8_SMOOTHQUANT_CFG"))
    scaled = {name: smoothed.params[name] for name in base.params}
    assert not torch.equal(scaled["layer1/out.weight"], base.params["layer1/out.weight"])
    assert_close(base.model.apply(scaled, tokens()), logits(base), 1e-4)


@pytest.mark.parametrize("method", ["refit", "sparsegpt"])
def test_compress_notes_each_matrix(base, method):
    errors = {}
    small = ft.compress(base, WINDOWS, method=method, format="INT4_AWQ_CFG", on_block=lambda _, new: errors.update(new))
    assert list(errors) == base.model.in_blocks and all(0 < error < 0.5 for error in errors.values())
    assert ft.quant.format_of(small.model) == ft.quant.Format("INT4_AWQ_CFG", 32)


def test_it_resumes_after_any_block_to_the_same_bits(base, tmp_path):
    expected, visited = passes.run(base, WINDOWS, METHOD), []
    method = [*METHOD, passes.Pass(lambda site: visited.append(site.matrices) or site, ())]
    for stop in (1, 2, 3, 3):
        going = passes.by_block(replace(base, params=copy(base.params)), WINDOWS, method, folder=tmp_path, donate=True)
        resumed = next(done.bundle for done in going if done.blocks == stop)
    assert visited == base.model.matrices and resumed.model == expected.model
    assert_same_bits((resumed.params, resumed.masks), (expected.params, expected.masks))
    with pytest.raises(ft.InputError, match="with other weights"):
        passes.run(replace(base, model=replace(base.model, depth=2)), WINDOWS, method, folder=tmp_path)


def test_lora_trains_its_adapters_alone_and_folds(base):
    adapted = ft.overlays.lora(base, rank=2)
    assert set(adapted.frozen) == set(base.params)
    tuned = adapted.at(trained(adapted))
    assert_same_bits({name: tuned.params[name] for name in base.params}, base.params)
    assert kl(base, tuned) > 1e-4
    folded = ft.overlays.fold(tuned)
    assert folded.model == base.model and folded.params.keys() == base.params.keys()
    assert_close(logits(folded), logits(tuned), 1e-5)


def test_a_checkpoint_holds_its_state_and_its_overlays(base, tmp_path):
    adapted = ft.overlays.lora(passes.run(base, WINDOWS, METHOD), rank=2)
    state = trained(adapted, steps=1)
    ft.io.save_checkpoint(tmp_path, state, bundle=adapted)
    without_code = ft.load_checkpoint(tmp_path)
    assert without_code.bundle is None
    assert_same_bits(without_code.state, state)
    loaded = ft.load_checkpoint(tmp_path, model=base.model).bundle
    assert loaded.model == adapted.model and set(loaded.frozen) == set(adapted.frozen)
    assert_same_bits(logits(loaded), logits(adapted.at(state)))
    with pytest.raises(ft.InputError, match="holds the model GatedConv"):
        ft.load_checkpoint(tmp_path, model=replace(base.model, depth=2))


@pytest.mark.parametrize(
    "work",
    [
        lambda base, folder: ft.io.save_adapter(folder / "adapter", ft.overlays.lora(base, 2), "base"),
        lambda base, folder: ft.save(folder / "model.gguf", base),
        lambda base, folder: ft.quantize(base, WINDOWS, "q4_0"),
        lambda base, folder: passes.run(base, WINDOWS, passes.narrow({"mlp": 8})),
        lambda base, folder: passes.Calibration(base.model, base.params, [batch() | {"segments": batch()["inputs"]}]),
    ],
)
def test_what_only_the_decoder_can_do_is_refused_by_name(base, work, tmp_path):
    with pytest.raises(ft.InputError, match="GatedConv"):
        work(base, tmp_path)
    assert not list(tmp_path.iterdir())


class Untapped(GatedConv):
    def block(self, params, index, x, context, *, tap=None):
        return super().block(params, index, x, context)


def test_a_block_that_ignores_its_tap_is_named(base):
    with pytest.raises(ft.InputError, match="never showed its tap layer0/value"):
        passes.run(replace(base, model=Untapped(base.model.vocab)), WINDOWS, METHOD)


class WholeBlocks(ft.models.Decoder):
    stream = ft.models.Model.stream


@pytest.mark.parametrize("sequential", [True, False])
@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "gemma3_text", "granite"])
def test_the_decoder_gives_the_same_through_the_default_stream(family, sequential):
    decoder = bundle_of(family, torch.float64)
    windows = [copy(window) for window in WINDOWS]
    windows[0]["weights"][0, 5:] = 0

    def note_statistics(site):
        sums = {name: getattr(site.statistics, name) for name in ("gram", "cross", "peak")}
        return site.with_notes({f"{site.matrices[0]}/{name}": x for name, x in sums.items() if x is not None})

    method = METHOD if sequential else [passes.sparsify("2:4", "sparsegpt")]
    results = []
    for bundle in (decoder, replace(decoder, model=WholeBlocks(decoder.model.config))):
        *_, done = passes.by_block(bundle, windows, [note_statistics, *method], sequential=sequential)
        results.append((done.notes, done.bundle.params))
    assert_close(*results, 1e-7)
