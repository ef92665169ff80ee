"""`from_module`: the step and probes on modules that are not our decoder."""

import copy
import json

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import functrain as ft
from helpers import assert_close, assert_same_bits, batch, rows_of, stock, tokens


def convnet():
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 3, 3, bias=False), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten(), nn.Linear(48, 4)]
    return nn.Sequential(*layers).double()


def images(seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(6, 1, 6, 6, generator=generator).double(), torch.randint(4, (6,), generator=generator)


def classification(model):
    def objective(params, batch, key):
        logits, buffers = model.apply_with_buffers(params, batch[0], key=key)
        return cross_entropy(logits, batch[1], reduction="sum"), len(logits), ft.Aux(buffers=buffers)

    return objective


def phi():
    from transformers import PhiConfig, PhiForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return PhiForCausalLM(PhiConfig(vocab_size=256, max_position_embeddings=64, initializer_range=0.2, **sizes))


PROBES = {name: ft.probes.by_name(name) for name in ("diagnostics", "smoothness")} | {"top": ft.probes.sharpness(3)}


@pytest.mark.parametrize("donate", [False, True])
def test_a_convnet_with_batch_norm_trains_as_under_torch_optim_while_probed(donate):
    module = convnet()
    module[4].bias.requires_grad_(False)
    before, net = copy.deepcopy(module.state_dict()), ft.from_module(module)
    step = ft.make_step(classification(net.model), ft.optim.adamw(0.01), probes=PROBES, frozen=net.frozen)
    state = step.init(net.params, buffers=net.buffers)
    for seed in range(4):
        state, metrics = step(state, images(seed), donate=donate)
    assert_same_bits(dict(module.state_dict()), dict(before))
    assert all(value.isfinite() for value in metrics.values())

    optimizer = torch.optim.AdamW(module.parameters(), 0.01, weight_decay=0)
    for x, y in map(images, range(4)):
        optimizer.zero_grad()
        cross_entropy(module(x), y).backward()
        optimizer.step()
    assert_close(state.params | state.buffers, dict(module.state_dict()))
    assert_close(net.model.apply(state.params | state.buffers, x), module.eval()(x))


def test_a_convnet_with_batch_norm_sweeps_and_resumes(tmp_path):
    net, source = ft.from_module(convnet()), ft.data.from_batches([images(0), images(1)])
    runs = ft.sweep(lambda lr: ft.make_step(classification(net.model), ft.optim.sgdm(lr)), lr=[0.1, 0.5])
    states = runs(runs(runs.init(net.params, buffers=net.buffers), images(0))[0], images(1))[0]
    step = runs.build(0.5)
    for stop_at in (1, None):
        result = ft.fit(
            step, step.init(net.params, buffers=net.buffers), source, steps=2, out=tmp_path, stop_at=stop_at
        )
    assert_close(ft.tree.map(lambda leaf: leaf[1], states), result.state)


def test_randomness_comes_from_the_key_alone():
    net = ft.from_module(nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5, inplace=True), nn.RReLU(), nn.Dropout1d(0.5)))
    x, rng = torch.ones(16, 4), torch.get_rng_state()
    one, same, other = (net.model.apply(net.params, x, key=ft.random.key(seed)) for seed in (0, 0, 1))
    assert torch.equal(one, same) and not torch.equal(one, other) and torch.equal(torch.get_rng_state(), rng)


def test_dropout_survives_micro_batches_and_vmap():
    net = ft.from_module(nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1)).double())

    def build(size=None):
        def objective(params, x, key):
            return net.model.apply(params, x, key=key).square().sum(), len(x)

        return ft.make_step(objective, ft.optim.sgdm(0.1), micro_batch_size=size)

    runs, x, split = ft.sweep(build, seeds=[0, 1]), torch.randn(5, 4).double(), build(2)
    states, metrics = runs(runs.init(net.params), x)
    assert metrics["loss"][0] != metrics["loss"][1]
    assert_close(split(split.init(net.params, 1), x)[0], ft.tree.map(lambda leaf: leaf[1], states))


def test_a_modules_own_checkpointing_is_refused_not_run_on_stale_weights():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)

    net = ft.from_module(Checkpointed(nn.Linear(2, 2), nn.Tanh()))
    step = ft.make_step(lambda p, x, key: (net.model.apply(p, x).sum(), 1), ft.optim.sgdm(0.1))
    with pytest.raises(ft.InputError, match="checkpoint"):
        step(step.init(net.params), torch.ones(1, 2), donate=True)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("donate", [False, True])
def test_an_architecture_that_the_decoder_lacks_trains_as_under_torch_optim(donate, tied):
    module = phi()
    if tied:
        module.get_output_embeddings().weight = module.get_input_embeddings().weight
    module.gradient_checkpointing_enable()
    net = ft.models.wrap(module)
    step = ft.make_step(ft.losses.next_token(net.model), ft.optim.sgdm(0.1, beta=0.0), probes=PROBES)
    state, optimizer = step.init(net.params), torch.optim.SGD(module.parameters(), 0.1)
    for seed in range(3):
        state, metrics = step(state, batch(seed), donate=donate)
        optimizer.zero_grad()
        module(tokens(seed=seed), labels=tokens(seed=seed)).loss.backward()
        optimizer.step()
    assert_close(state.params, net.model.leaves_from(module.state_dict()), 1e-5)
    assert metrics["sharpness"] > 0


def test_commands_fall_back_to_the_module(cli, corpus, tmp_path):
    phi().save_pretrained(tmp_path / "phi")
    model, run = ("--model", tmp_path / "phi", "--tokenizer", "bytes"), tmp_path / "run"
    for stop in (("--stop-at", 2), ()):
        cli("diagnose", *model, "--data", corpus, "--steps 4 --length 16 --probes sharpness@4 --out", run, *stop)
    assert rows_of(run)[-1]["sharpness"] > 0
    cli("export", run, "--out", tmp_path / "exported")
    saved = ft.load_checkpoint(run)
    expected = saved.model.apply(saved.state.params, tokens())
    for folder in (run / "model", tmp_path / "exported"):
        assert_close(stock(folder)(tokens()).logits, expected, 1e-5)
    assert "perplexity" in cli("eval", "--model", run, "--data", corpus, "--dtype", "bfloat16").out


def test_another_architecture_in_a_format_that_we_cannot_read_is_refused(tmp_path):
    config = {"model_type": "bloom", "quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(ft.InputError, match="quant_method = 'bitsandbytes'"):
        ft.load(tmp_path, wrap=True, tokenizer="bytes")
