"""transformers' own models behind the protocol, against transformers itself."""

from dataclasses import replace

import pytest
import torch

import functrain as ft
from helpers import assert_close, batch, tokens
from wrapped_families import FAMILIES, published, stock


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    return published(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def base(folder):
    return ft.load(folder)


def gradient(bundle, rows):
    def loss(params):
        total, weight = ft.losses.next_token(bundle.model)(params, rows, None)[:2]
        return total / weight

    trained = {name: leaf.clone().requires_grad_() for name, leaf in bundle.params.items() if name not in bundle.frozen}
    return dict(zip(trained, torch.autograd.grad(loss(bundle.params | trained), list(trained.values())), strict=True))


def test_logits_and_gradients_are_those_of_transformers(folder, base):
    module = stock(folder)
    rows = batch(length=20)
    rows["weights"][0, 11:] = 0
    logits = module(input_ids=rows["inputs"]).logits
    assert isinstance(base.model, ft.models.ModuleLM)
    assert_close(base.model.apply(base.params, rows["inputs"]), logits, 2e-5)

    is_target = rows["weights"].bool()
    torch.nn.functional.cross_entropy(logits[is_target], rows["targets"][is_target]).backward()
    grads = {key: parameter.grad for key, parameter in module.named_parameters() if parameter.grad is not None}
    assert_close(gradient(base, rows), base.model.leaves_from(grads), 2e-5)
    assert_close(gradient(replace(base, model=replace(base.model, remat=True)), rows), gradient(base, rows), 1e-6)


def test_the_blocks_replay_to_the_logits(base):
    model = base.model
    x, context = model.enter(base.params, {"inputs": tokens()})
    for index in range(len(model.blocks)):
        x = model.block(base.params, index, x, context)
    assert_close(model.head(base.params, x), model.apply(base.params, tokens()), 1e-5)


@pytest.mark.parametrize("beams", [1, 2])
def test_generation_is_that_of_transformers(folder, base, beams):
    module = stock(folder)
    prompts = [tokens(1, length, seed=length)[0].tolist() for length in (3, 11, 6)]
    settings = {"max_new_tokens": 5, "num_beams": beams, "do_sample": False, "eos_token_id": None}
    expected = [module.generate(torch.tensor([prompt]), **settings)[0, len(prompt) :].tolist() for prompt in prompts]
    assert ft.evaluate.generate(base.model, base.params, prompts, 5, beams=beams) == expected


def test_calibration_sees_what_hooks_in_transformers_see(folder, base):
    module = stock(folder)
    rows = batch(length=20)
    inputs = {}
    for name in base.model.in_blocks:
        if name not in base.model.routed:
            linear = module.get_submodule(base.model.slots[f"{name}.weight"].key.removesuffix(".weight"))
            linear.register_forward_pre_hook(lambda _, args, name=name: inputs.update({name: args[0].flatten(0, -2)}))
    module(input_ids=rows["inputs"])
    calibration = ft.passes.Calibration(base.model, base.params, [rows])
    assert_close(
        {name: torch.cat([*calibration.inputs(base.params, name, keep=True)]) for name in inputs}, inputs, 5e-5
    )


def test_a_refit_of_a_whole_model_changes_nothing(base):
    """Every target, whether the stream, an output or the experts' sum, is then met by the weights as they are."""
    windows = [batch(seed, length=48) for seed in range(2)]
    refitted = ft.passes.run(base, windows, [ft.passes.refit(ridge=0.01)], progress=False)
    assert_close(refitted.params, base.params, 2e-3)


def test_the_refit_makes_up_for_rounding(base):
    windows = [batch(seed, rows=8, length=64) for seed in range(4)]

    def kl(passes):
        rounded = ft.passes.run(base, windows, passes, progress=False)
        original, changed = (
            each.model.apply(each.params, windows[0]["inputs"]).log_softmax(2) for each in (base, rounded)
        )
        return (original.exp() * (original - changed)).sum(2).mean()

    assert kl([ft.passes.refit(), ft.passes.quantize("q4_0")]) < 0.8 * kl(
        [ft.passes.quantize("q4_0", rounding="nearest")]
    )
