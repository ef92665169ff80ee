"""A user's own `nn.Module` behind the protocol, against the module itself."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import functrain as ft
from helpers import assert_close, batch, tokens
from small_configs import runnable
from wrapped_families import published, stock


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm = nn.LayerNorm(32)
        self.qkv = nn.Linear(32, 96)
        self.out = nn.Linear(32, 32)
        self.mlp = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.Dropout(dropout))
        self.register_buffer("visible", torch.ones(64, 64).tril())

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        scores = (q @ k.mT).masked_fill(self.visible[: x.shape[1], : x.shape[1]] == 0, -torch.inf)
        x = x + 0.5 * self.out(scores.softmax(-1) @ v)
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, dropout=0.0, between=lambda index, x: x):
        super().__init__()
        torch.manual_seed(0)
        self.wte = nn.Embedding(256, 32)
        self.wpe = nn.Embedding(64, 32)
        self.h = nn.ModuleList(Block(dropout) for _ in range(3))
        self.lm_head = nn.Linear(32, 256, bias=False)
        self.lm_head.weight = self.wte.weight
        self.between = between

    def forward(self, ids):
        x = self.wte(ids) + self.wpe.weight[: ids.shape[1]]
        for index, block in enumerate(self.h):
            x = block(self.between(index, x))
        return self.lm_head(x) / 8


def test_its_wiring_is_found():
    model = ft.models.wrap(GPT()).model
    assert model.blocks[2] == [
        ft.models.Group(("blocks.2.qkv",), "blocks.2.norm"),
        ft.models.Group(("blocks.2.out",), None, True, 0.5),
        ft.models.Group(("blocks.2.mlp.1",), "blocks.2.mlp.0"),
        ft.models.Group(("blocks.2.mlp.3",), None, True, 1.0),
    ]
    assert (model.vocab, model.tables, model.head_name) == (256, ["embed"], "embed")


def test_lora_trains_it_and_folds_into_its_own_state_dict():
    module = GPT()
    tuned = ft.overlays.lora(ft.models.wrap(module), rank=2)
    step = ft.make_step(ft.losses.next_token(tuned.model), ft.optim.adamw(1e-2), frozen=tuned.frozen)
    state = step.init(tuned.params)
    losses = []
    for _ in range(5):
        state, metrics = step(state, batch())
        losses.append(metrics["loss"])
    assert losses[-1] < losses[0]
    merged = ft.overlays.fold(tuned.at(state))
    assert merged.frozen == tuple(f"blocks.{index}.visible" for index in range(3))
    module.load_state_dict(merged.model.state_dict(merged.params), strict=False)
    assert_close(tuned.model.apply(state.params, tokens()), module(tokens()), 1e-4)


def test_dropout_follows_the_key_and_remat_draws_the_same():
    net = ft.models.wrap(GPT(dropout=0.5))

    def gradient(model, key):
        leaf = net.params["embed.weight"].clone().requires_grad_()
        loss, _ = ft.losses.next_token(model)(net.params | {"embed.weight": leaf}, batch(), key)
        return torch.autograd.grad(loss, leaf)[0]

    dropped = gradient(net.model, ft.random.key(1))
    assert_close(gradient(replace(net.model, remat=True), ft.random.key(1)), dropped, 1e-5)
    assert not torch.allclose(gradient(net.model, ft.random.key(2)), dropped)
    assert_close(net.model.apply(net.params, tokens()), GPT()(tokens()), 1e-5)


def test_blocks_that_do_not_replay_are_refused_with_the_block_and_still_train():
    module = GPT(between=lambda index, x: x.tanh() if index == 2 else x)
    net = ft.models.wrap(module)
    with pytest.raises(ft.InputError, match=r"GPT cannot be calibrated .* block 2 \(h\.2\)"):
        ft.compress(net, [batch()])
    total, weight = ft.losses.next_token(net.model)(net.params, batch())
    expected = nn.functional.cross_entropy(module(batch()["inputs"]).mT, batch()["targets"])
    assert_close(total / weight, expected, 1e-5)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True) for _ in range(2))
        self.classes = nn.Linear(32, 3)

    def forward(self, patches):
        for layer in self.layers:
            patches = layer(patches)
        return self.classes(patches.mean(1))


@pytest.mark.parametrize(
    ("build", "shape"),
    [(lambda: nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 8)), (32,)), (Encoder, (5, 32))],
    ids=["no blocks", "encoder"],
)
def test_a_module_of_other_inputs_than_tokens_is_calibrated(build, shape):
    torch.manual_seed(0)
    module = build().eval()
    inputs = torch.randn(256, *shape[:-1], 4) @ torch.randn(4, 32)
    net = ft.models.wrap(module, inputs[:2])
    expected = module(inputs)
    assert_close(net.model.apply(net.params, inputs), expected, 1e-5)

    def error(method):
        sparse = ft.compress(net, [{"inputs": part} for part in inputs.split(64)], method=method)
        return (sparse.model.apply(sparse.params, inputs) - expected).norm()

    assert error("refit") < 0.5 * error("sparse_magnitude")


def test_a_module_that_takes_no_tokens_asks_for_an_example():
    with pytest.raises(ft.InputError, match=r"Sequential does not run on an input of shape .* `example`"):
        ft.models.wrap(nn.Sequential(nn.Conv2d(3, 4, 3)))


def test_a_changed_model_of_transformers_is_the_users_own():
    module = runnable("phi")
    assert ft.models.wrap(module).model.is_stock
    module.model.layers[1].mlp.register_forward_hook(lambda part, inputs, output: 2 * output)
    net = ft.models.wrap(module)
    assert not net.model.is_stock
    assert_close(net.model.apply(net.params, tokens()), module(tokens()).logits, 1e-5)


@pytest.mark.parametrize(
    "change",
    [
        lambda body: setattr(body.layers[1].mlp, "act_fn", nn.ReLU()),
        lambda body: setattr(body.layers[1].self_attn, "scaling", 1.0),
        lambda body: body.rotary_emb.inv_freq.div_(4),
    ],
    ids=["class", "number", "buffer"],
)
def test_no_change_to_a_model_of_transformers_is_lost(change):
    module = runnable("llama")
    change(module.model)
    net = ft.models.wrap(module)
    assert_close(net.model.apply(net.params, tokens()), module(tokens()).logits, 1e-5)


def test_a_loaded_model_in_16_bits_is_stock_and_gets_fp32_leaves(tmp_path):
    net = ft.models.wrap(stock(published("lfm2", tmp_path), dtype=torch.bfloat16))
    assert net.model.is_stock and net.stored_dtype == "bfloat16"
    assert {leaf.dtype for leaf in net.params.values()} == {torch.float32}


def test_another_setting_is_another_model():
    assert ft.models.wrap(GPT()).model.identity == ft.models.wrap(GPT().eval()).model.identity
    other = GPT()
    other.h[0].temperature = 0.1
    assert ft.models.wrap(other).model.identity != ft.models.wrap(GPT()).model.identity


def test_logits_of_the_last_token_alone_are_refused():
    class Last(GPT):
        def forward(self, ids):
            return super().forward(ids)[:, -1:]

    with pytest.raises(ft.InputError, match="Last does not give logits for each token"):
        ft.models.wrap(Last())
