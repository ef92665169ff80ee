"""Cuts of models that run on transformers' code, or on the user's."""

from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from functools import cache

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import functrain as ft
from functrain.prune import Goal, Widths
from helpers import assert_close, assert_same_bits, tokens
from llama_cpp import log_probabilities, needs_llama_cpp
from own_models import Gated
from small_configs import built, candidates
from wrapped_families import FAMILIES, published, stock

TOKENS = tokens(length=21)  # longer than the sliding windows
WINDOWS = [ft.losses.token_batch(TOKENS)]
WITH_EXPERTS = ("qwen3_5_moe", "gpt_oss", "granitemoehybrid")
WRITERS = ("mlp.down_proj.weight", "feed_forward.w2.weight", "experts.down_proj")


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """Gives a family's bundle, and transformers' model of the same folder."""

    @cache
    def load(name, depth=4):
        config = deepcopy(FAMILIES[name])
        text = config.get("text_config", config)
        if depth != 4:
            text |= {"num_hidden_layers": depth, "layer_types": text["layer_types"] * (depth // 4)}
        folder = published(config, tmp_path_factory.mktemp(name))
        return ft.load(folder, wrap=True), stock(folder)

    return load


def shuffled(size):
    return torch.randperm(size, generator=torch.Generator().manual_seed(size)).float()


def by_lot(axes, kind, state):
    sizes = ft.axes.sizes(axes, state.params)
    return {axis: shuffled(sizes[axis]) for axis in axes.of_kind(kind)}


def with_mlp(base, width):
    return Goal(Widths.of(base.axes, base.params)._replace(mlp=width))


def logits_of(bundle):
    return bundle.model.apply(bundle.params, TOKENS)


def assert_all_agree(masked, smaller, folder):
    """The masked model in transformers, the shrunk one and its export give the same logits."""
    expected = masked(input_ids=TOKENS).logits
    assert_close(logits_of(smaller), expected, 1e-4)
    ft.save(folder, smaller)
    exported = stock(folder)
    assert_close(exported(input_ids=TOKENS).logits, expected, 1e-4)
    assert_same_bits(ft.load(folder, wrap=True).params, smaller.params)
    return exported


def size_of(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_narrower_mlps_compute_what_zeroed_neurons_do(family, tmp_path, name):
    base, original = family(name)
    widest = Widths.of(base.axes, base.params).mlp
    smaller = ft.prune.shrink(base, WINDOWS, with_mlp(base, widest // 2 + 2), score=by_lot, repair=False)

    masked = deepcopy(original)
    for key, weight in masked.named_parameters():
        if key.endswith(WRITERS) and "vision" not in key:
            columns = weight.mT if name == "gpt_oss" else weight
            width = columns.shape[-1]
            columns[..., shuffled(width) < width - (widest // 2 + 2) * width // widest] = 0
    exported = assert_all_agree(masked, smaller, tmp_path)
    stored = [ft.prune.count_parameters(each.model, each.params, padded=True) for each in (base, smaller)]
    assert size_of(original) - size_of(exported) == stored[0] - stored[1] > 0


class WithoutExperts(TorchFunctionMode):
    """A masked expert has a logit of minus infinity in its router."""

    def __init__(self, module, dead):
        super().__init__()
        routers = ("router.weight", "mlp.gate.weight")
        self.routers = {id(weight) for key, weight in module.named_parameters() if key.endswith(routers)}
        self.dead = dead

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        is_router = func is nn.functional.linear and id(args[1]) in self.routers
        return result.masked_fill(self.dead, -torch.inf) if is_router else result


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_fewer_experts_compute_what_a_router_does_that_never_chooses_the_others(family, tmp_path, name):
    base, original = family(name)
    smaller = ft.prune.shrink(base, WINDOWS, Goal(experts=3), score=by_lot)

    def masked(input_ids):
        with WithoutExperts(original, shuffled(4) == 0):
            return original(input_ids=input_ids)

    assert_all_agree(masked, smaller, tmp_path)
    # A step that was made before the cut still has the model from then.
    assert torch.equal(base.model.apply(smaller.params, TOKENS), logits_of(smaller))


def removed_blocks(base, smaller):
    def sums(bundle):
        blocks = [bundle.model.block_leaves(bundle.params, index) for index in range(len(bundle.model.blocks))]
        return [ft.tree.checksum(list(leaves.values())) for leaves in blocks]

    return [index for index, checksum in enumerate(sums(base)) if checksum not in sums(smaller)]


def skipping(module, paths):
    def hand_on(block, args, kwargs, output):
        x = args[0] if args else kwargs["hidden_states"]
        return x if torch.is_tensor(output) else (x, *output[1:])

    def run(input_ids):
        with ExitStack() as hooks:
            for path, part in module.named_modules():
                if "vision" not in path and path.endswith(tuple(paths)):
                    hooks.enter_context(part.register_forward_hook(hand_on, with_kwargs=True))
            return module(input_ids=input_ids, use_cache=False)

    return run


def with_faint_blocks(monkeypatch, faint):
    """Make the Fisher scores say that these blocks matter least."""
    fisher = ft.prune.fisher

    def scores(*args, **settings):
        measured = fisher(*args, **settings)
        measured["blocks"] = torch.tensor([0 if index in faint else 1e9 for index in range(len(measured["blocks"]))])
        return measured

    monkeypatch.setattr("functrain.passes._scores.fisher", scores)


@pytest.mark.parametrize(
    ("name", "depth", "faint", "expected"),
    [
        ("ministral3", 4, [1], [1]),
        ("lfm2", 4, [0], [0]),
        ("granitemoehybrid", 4, [1], [1]),
        ("gpt_oss", 4, [1, 2], [1, 2]),
        ("gpt_oss", 4, [0], [3]),  # Sliding and full attention must still alternate.
        ("qwen3_5", 8, [1, 2, 3, 4], [1, 2, 3, 4]),
        ("qwen3_5_moe", 8, [0], [7]),  # The config says that every fourth block has attention.
        ("gemma4", 8, [2], [2]),
        ("gemma4", 4, [0, 1, 3], [2]),  # Later blocks read the keys of the first two, and the last must be full.
    ],
)
def test_fewer_blocks_compute_what_skipping_does(family, monkeypatch, tmp_path, name, depth, faint, expected):
    base, original = family(name, depth)
    with_faint_blocks(monkeypatch, faint)
    smaller = ft.prune.shrink(base, WINDOWS, Goal(layers=depth - len(expected)), repair=False)
    assert removed_blocks(base, smaller) == expected
    exported = assert_all_agree(skipping(original, [f"layers.{index}" for index in expected]), smaller, tmp_path)
    assert torch.equal(base.model.apply(smaller.params, TOKENS), logits_of(smaller))
    generated = exported.generate(TOKENS[:1], max_new_tokens=2, min_new_tokens=2, do_sample=False)
    assert generated.shape == (1, 23)


def test_a_block_that_depends_on_its_number_does_not_move(monkeypatch):
    original = built(next(candidates("gpt2")) | {"scale_attn_by_inverse_layer_idx": True})
    base = ft.models.wrap(original)
    with_faint_blocks(monkeypatch, [0])
    smaller = ft.prune.shrink(base, WINDOWS, Goal(layers=3), repair=False)
    assert removed_blocks(base, smaller) == [3]
    assert_close(logits_of(smaller), skipping(original, ["h.3"])(TOKENS).logits, 1e-4)


def error_of(bundle, base, windows):
    inputs = windows[0]["inputs"]
    return (bundle.model.apply(bundle.params, inputs) - base.model.apply(base.params, inputs)).norm()


@pytest.mark.parametrize(("name", "layers"), [("gemma4", 3), ("lfm2", 3), ("gpt_oss", None)])
def test_the_refit_helps_and_resumes_within_a_limit_of_parameters(family, tmp_path, name, layers):
    base, _ = family(name)
    windows = [ft.losses.token_batch(tokens(rows=16, length=33))]
    goal = Goal(layers=layers, parameters=int(0.68 * ft.tree.size(base.params)), experts=None if layers else 4)
    whole = ft.prune.shrink(base, windows, goal)
    assert ft.prune.count_parameters(whole.model, whole.params, padded=True) <= goal.parameters
    assert Widths.of(whole.axes, whole.params).mlp < Widths.of(base.axes, base.params).mlp
    assert error_of(whole, base, windows) < 0.95 * error_of(
        ft.prune.shrink(base, windows, goal, repair=False), base, windows
    )

    def stop(blocks, notes):
        if blocks == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ft.prune.shrink(base, windows, goal, on_block=stop, folder=tmp_path)
    assert_same_bits(ft.prune.shrink(base, windows, goal, folder=tmp_path).params, whole.params)


@pytest.mark.parametrize("score", ["fisher", "taylor", "acts", "magnitude", "random"])
def test_a_wrapped_llama_is_cut_as_the_decoder_cuts_it(tmp_path, score):
    folder = published(FAMILIES["lfm2"] | {"model_type": "llama", "layer_types": None}, tmp_path)
    results = []
    for wrap in (False, True):
        base = ft.load(folder, wrap=wrap)
        results.append(logits_of(ft.prune.shrink(base, WINDOWS, with_mlp(base, 100), score=score, ridge=0.1)))
    assert_close(*results, 1e-3)


@pytest.mark.parametrize("name", ["gpt_oss", "granitemoehybrid"])
@pytest.mark.parametrize("score", ["fisher", "taylor", "acts", "magnitude"])
def test_each_score_finds_the_idle_neurons_of_fused_gates(family, name, score):
    base, _ = family(name)
    width = Widths.of(base.axes, base.params).mlp
    flags = {f"mlp.{index}": shuffled(width) >= 16 for index in range(4)}
    live = ft.axes.expand(base.axes, flags, base.params)
    base = replace(base, params={key: leaf * live[key] if key in live else leaf for key, leaf in base.params.items()})
    smaller = ft.prune.shrink(base, WINDOWS, with_mlp(base, width - 16), score=score, repair=False)
    assert_close(logits_of(smaller), logits_of(base), 1e-4)


def test_fisher_scores_of_blocks_and_experts_are_the_decoders(tmp_path):
    config = FAMILIES["gpt_oss"] | {"model_type": "mixtral", "rope_parameters": None, "sliding_window": None}
    decoder, wrapped = (ft.load(published(config, tmp_path), wrap=wrap) for wrap in (False, True))
    expected, actual = (ft.prune.fisher(each.model, each.params, WINDOWS) for each in (decoder, wrapped))
    for name in ("neurons.0", "outputs.2", "mlp.3"):
        assert_close(actual[name], expected[name], 1e-3)
    assert actual["blocks"].argmax() == expected["blocks"].argmax()


def test_what_cannot_be_cut_is_refused_by_name(family):
    def refusal(base, goal):
        with pytest.raises(ft.InputError) as error:
            ft.prune.preview(base, goal)
        return str(error.value)

    qwen, _ = family("qwen3_5")
    assert "kv_heads axis cannot be pruned: in the code of qwen3_5" in refusal(qwen, Goal(Widths(1, 2, 64)))
    assert refusal(qwen, Goal(Widths(1, 2, 64))).endswith("These can: mlp.")
    assert "qwen3_5 has no fused experts" in refusal(qwen, Goal(experts=2))
    assert "cannot be cut to 3 of its 4 blocks: transformers' cache" in refusal(qwen, Goal(layers=3))
    with pytest.raises(ft.InputError, match="group axis cannot be pruned"):
        ft.passes.run(qwen, WINDOWS, [ft.passes.narrow({"group": 1})])

    with_inner_norm = ft.models.wrap(built(next(candidates("bitnet"))))
    assert "bitnet has no MLP that computes the same" in refusal(with_inner_norm, with_mlp(with_inner_norm, 64))
    of_fixed_width = ft.models.wrap(built(next(candidates("bloom"))))
    assert "no setting of a bloom config" in refusal(of_fixed_width, with_mlp(of_fixed_width, 64))
    grouped = next(candidates("glm4_moe")) | {"n_routed_experts": 8, "n_group": 2, "head_dim": 16}
    assert "as with groups" in refusal(ft.models.wrap(built(grouped)), Goal(experts=4))

    moe, _ = family("gpt_oss")
    assert "must be from 2" in refusal(moe, Goal(experts=1))
    with pytest.raises(ft.InputError, match="experts cannot be masked"):
        ft.prune.plan(moe.axes, moe.params, "experts", 0.25, steps=10)


def test_shared_experts_follow_where_one_setting_gives_both_widths(tmp_path):
    config = next(candidates("glm4_moe")) | {"moe_intermediate_size": 64, "n_shared_experts": 2, "head_dim": 16}
    base = ft.models.wrap(built(config))
    smaller = ft.prune.shrink(base, WINDOWS, with_mlp(base, 32)._replace(experts=3, layers=3))
    ft.save(tmp_path, smaller)
    exported = stock(tmp_path)
    assert (exported.config.moe_intermediate_size, exported.config.intermediate_size) == (32, 128)
    assert exported.model.layers[-1].mlp.shared_experts.up_proj.out_features == 64
    assert_close(exported(input_ids=TOKENS).logits, logits_of(smaller), 1e-4)


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize(("name", "depth"), [("lfm2", 4), ("gemma4", 8), ("qwen3_5_moe", 8)])
def test_a_shrunk_model_runs_in_llama_cpp_and_can_be_quantized(family, corpus, tmp_path, name, depth):
    base, _ = family(name, depth)
    goal = with_mlp(base, 50)._replace(layers=depth - 1, experts=3 if name in WITH_EXPERTS else None)
    smaller = ft.prune.shrink(base, WINDOWS, goal)
    ft.save(tmp_path / "model.gguf", smaller)
    theirs, ours = log_probabilities(tmp_path / "model.gguf", smaller, corpus, chunks=2)
    assert (theirs - ours).abs().mean() < 0.01

    if name == "lfm2":
        quantized = ft.quantize(smaller, WINDOWS, "w4a16")
        ft.save(tmp_path / "packed", quantized)
        assert_close(stock(tmp_path / "packed")(input_ids=TOKENS).logits, logits_of(quantized), 1e-3)


def test_a_module_of_the_users_own_gets_narrower(tmp_path):
    torch.manual_seed(0)
    layers = [nn.Linear(6, 24), nn.PReLU(24), nn.Linear(24, 12), nn.Tanh(), nn.Linear(12, 10), nn.LayerNorm(10)]
    module = nn.Sequential(*layers, nn.Linear(10, 2))
    inputs = torch.randn(64, 6)
    base = ft.models.wrap(module, inputs[:4])
    windows = [{"inputs": inputs}]
    smaller = ft.prune.shrink(base, windows, with_mlp(base, 12), score=by_lot, repair=False)
    assert [len(smaller.params[f"{name}.weight"]) for name in "01246"] == [12, 12, 6, 10, 2]

    with torch.no_grad():
        module[2].weight[:, shuffled(24) < 12] = 0
        module[4].weight[:, shuffled(12) < 6] = 0
    assert_close(smaller.model.apply(smaller.params, inputs), module(inputs), 1e-5)
    refitted = ft.prune.shrink(base, windows, with_mlp(base, 12), score="acts")
    assert error_of(refitted, base, windows) < error_of(smaller, base, windows) / 2
    ft.save(tmp_path, refitted)
    assert_same_bits(ft.load(tmp_path, architecture=base.model).params, refitted.params)
    with pytest.raises(ft.InputError, match="Fisher scores need a model of tokens"):
        ft.prune.shrink(base, windows, with_mlp(base, 12))


def test_a_subclasses_new_leaves_count_towards_the_limit():
    plain = ft.load("tiny-llama")
    model = Gated(plain.model.config)
    base = replace(plain, model=model, params=model.init(0))
    assert ft.prune.count_parameters(model, base.params, padded=False) == ft.tree.size(base.params)
    limit = ft.tree.size(plain.params)
    assert ft.tree.size(ft.prune.shrink(base, WINDOWS, Goal(parameters=limit)).params) <= limit
