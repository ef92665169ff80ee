"""transformers' own models behind the protocol, against transformers itself."""

from dataclasses import dataclass, replace

import pytest
import torch

import functrain as ft
from functrain.models._head import CurvedHead
from helpers import assert_close, batch, tokens
from small_configs import runnable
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


def test_scales_fold_only_where_that_changes_nothing(base):
    @dataclass(frozen=True)
    class ScalingAlone(ft.quant.Quantizer):
        def round(self, weight, scale):
            return weight

    windows = [batch(length=32)]
    quantize = ft.passes.quantize(ScalingAlone("int8", "row", scaling="smoothquant"))
    scaled = ft.passes.run(base, windows, [quantize], progress=False)
    assert any(not torch.equal(scaled.params[name], leaf) for name, leaf in base.params.items())
    assert_close(scaled.model.apply(scaled.params, tokens()), base.model.apply(base.params, tokens()), 1e-4)


def test_a_paged_model_gives_the_same_bits(folder, base):
    paged = ft.load(folder, paged=True)
    assert type(paged.params["embed.weight"]).__name__ == "Paged"
    whole, from_disk = (ft.compress(each, [batch(length=32)]) for each in (base, paged))
    assert_close(ft.parallel.whole(from_disk.params), whole.params, 0)
    prompts = tokens(2, 5).tolist()
    assert ft.evaluate.generate(paged.model, paged.params, prompts, 4) == ft.evaluate.generate(
        base.model, base.params, prompts, 4
    )


def test_grad_under_vmap_gives_each_rows_gradient(base):
    rows = batch(rows=2)
    trained = {name: leaf for name, leaf in base.params.items() if name not in base.frozen}

    def loss(trained, row):
        total, weight = ft.losses.next_token(base.model)(base.params | trained, ft.tree.map(lambda x: x[None], row))
        return total / weight

    by_row = torch.func.vmap(torch.func.grad(loss), (None, 0))(trained, rows)
    assert_close(ft.tree.map(lambda leaf: leaf[1], by_row), gradient(base, ft.tree.map(lambda x: x[1:], rows)), 1e-4)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gpt_oss"])
def test_the_balance_loss_is_that_of_transformers(family, tmp_path):
    base = ft.load(published(family, tmp_path))
    row = batch(rows=1)
    plain, balanced = (ft.losses.next_token(base.model, balance=weight)(base.params, row)[0] for weight in (0.0, 1.0))
    expected = stock(tmp_path)(input_ids=row["inputs"], output_router_logits=True).aux_loss
    assert_close((balanced - plain) / row["weights"].sum(), expected, 1e-4)
    assert base.model.balance > 0


def test_small_matrices_that_steer_get_no_overlays(tmp_path):
    model = ft.load(published("qwen3_5_moe", tmp_path)).model
    names = [tuple(name.removeprefix("blocks.0.") for name in group.matrices) for group in model.blocks[0]]
    assert names == [
        ("linear_attn.in_proj_qkv", "linear_attn.in_proj_z"),
        ("linear_attn.out_proj",),
        ("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
        ("mlp.shared_expert.down_proj",),
        ("mlp.experts.gate_up_proj",),
        ("mlp.experts.down_proj",),
    ]


@pytest.mark.parametrize("model_type", ["deepseek_v3", "mamba", "rwkv"])
def test_generation_is_right_where_transformers_cannot_pad_or_cache(model_type):
    module = runnable(model_type)
    net = ft.models.wrap(module)
    prompts = [tokens(1, length, seed=length)[0].tolist() for length in (3, 7)]
    for prompt, answer in zip(prompts, ft.evaluate.generate(net.model, net.params, prompts, 4), strict=True):
        logits = module(input_ids=torch.tensor([prompt + answer]), use_cache=False).logits
        assert logits[0, len(prompt) - 1 : -1].argmax(1).tolist() == answer


def test_a_config_that_is_not_causal_is_refused():
    config = runnable("bert").config.to_dict()
    assert ft.load(config).model.vocab == config["vocab_size"]
    with pytest.raises(ft.InputError, match="bert is no causal language model"):
        ft.load(config | {"is_decoder": False})


@pytest.mark.parametrize("model_type", ["gemma2", "phi"], ids=["soft cap", "bias"])
def test_a_curved_head_makes_its_logits_a_chunk_at_a_time(model_type, monkeypatch):
    module = runnable(model_type)
    module.lm_head.weight.data *= 30
    net = ft.models.wrap(module)
    rows = batch()
    torch.nn.functional.cross_entropy(module(rows["inputs"]).logits.mT, rows["targets"]).backward()
    expected = net.model.leaves_from({key: parameter.grad for key, parameter in module.named_parameters()})

    heights = []
    logits = CurvedHead.logits
    monkeypatch.setattr(CurvedHead, "logits", lambda head, x: heights.append(len(x)) or logits(head, x))
    monkeypatch.setattr("functrain.losses._cross_entropy.LOGITS_AT_ONCE", 10 * net.model.vocab)
    assert_close(gradient(net, rows), expected, 2e-4)
    assert max(heights) == 10


def test_a_paged_table_is_not_read_whole_for_a_lookup(tmp_path):
    folder = published("gemma4", tmp_path, torch.bfloat16)
    whole, paged = ft.load(folder), ft.load(folder, paged=True)
    paged.params[f"{paged.model.tables[0]}.weight"]._make = None
    assert_close(paged.model.apply(paged.params, tokens()), whole.model.apply(whole.params, tokens()), 0)


def test_a_model_with_a_backward_pass_of_its_own_is_refused_for_training():
    net = ft.models.wrap(runnable("reformer"))
    with pytest.raises(ft.InputError, match="reformer runs its blocks with a backward pass of its own"):
        ft.overlays.lora(net, rank=2)
    with pytest.raises(ft.InputError, match="backward pass of its own"):
        gradient(net, batch())
