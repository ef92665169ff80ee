"""The decoder against transformers, and its fast paths against its formulas."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch

import functrain as ft
from functrain._runtime import kernels as _kernels
from functrain.losses._cross_entropy import cross_entropy, head_cross_entropy
from functrain.models._decoder import layers as _layers
from functrain.models._decoder.families import is_implemented
from helpers import CONFIGS, FAMILIES, assert_close, batch, bundle_of, stock, tokens


def gradient(model, params, data, first_order, key=None):
    return ft.autodiff.value_and_grad(
        lambda p: ft.losses.next_token(model)(p, data, key), params, first_order=first_order
    )


@pytest.mark.parametrize("family", CONFIGS)
def test_logits_and_gradients_match_transformers(family, tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(**deepcopy(CONFIGS[family]))).eval()
    for parameter in theirs.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    theirs.save_pretrained(tmp_path, max_shard_size="40KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    ours, ids = ft.load(tmp_path), tokens(length=40)
    assert ours.model.config == ft.models.decoder(CONFIGS[family]).config

    output = theirs(ids, labels=ids)
    output.loss.backward()
    assert_close(ours.model.apply(ours.params, ids), output.logits, 2e-5)
    # Gemma's gains are stored less 1, which their gradients are not.
    slopes = {name: leaf.grad for name, leaf in theirs.named_parameters()}
    expected = ft.tree.sub(*(ft.models.from_stock_weights(ours.model, x) for x in (slopes, ft.tree.zeros_like(slopes))))
    for first_order in (False, True):
        loss, weight, grads = gradient(ours.model, ours.params, ft.losses.token_batch(ids), first_order)
        assert_close(loss / weight, output.loss, 1e-5)
        assert_close(ft.tree.scale(1 / weight, grads), expected, 1e-5)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family in CONFIGS])
def test_missing_config_values_default_as_in_transformers(family):
    from transformers import AutoConfig

    # By default Granite 4 has Mamba layers and experts.
    given = {"layer_types": ["attention"] * 32, "num_local_experts": 0} if family == "granitemoehybrid" else {}
    complete = AutoConfig.for_model(family, **given).to_dict()
    assert ft.models.decoder({"model_type": family, **given}) == ft.models.decoder(complete)


@pytest.mark.parametrize(
    "change",
    [{"layer_types": ["attention", "mamba"]}, {"layer_types": None}, {"num_local_experts": 4}],
    ids=["hybrid", "mamba alone", "experts"],
)
def test_a_granite_4_with_mamba_layers_or_experts_is_left_to_transformers(change):
    assert is_implemented(CONFIGS["granitemoehybrid"])
    assert not is_implemented(CONFIGS["granitemoehybrid"] | change)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_fresh_weights_are_distributed_as_in_transformers(family):
    from transformers import AutoConfig, AutoModelForCausalLM

    if family == "gpt2":  # 5.12 and earlier forget to scale the matrices that write to the stream
        pytest.importorskip("transformers", minversion="5.15")
    ours = ft.load(f"mini-{family}")
    theirs = dict(AutoModelForCausalLM.from_config(AutoConfig.for_model(**ours.config)).named_parameters())
    moments = lambda weights: {k: torch.stack([v.mean(), v.std()]) for k, v in weights.items()}  # noqa: E731
    assert_close(moments(ft.models.to_stock_weights(ours.model, ours.params)), moments(theirs), 1e-3)


def test_the_published_gpt2_size_has_its_parameter_count():
    with torch.device("meta"):
        assert ft.tree.size(ft.models.decoder("base-gpt2").init(0)) == 124_439_808


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("llama", {"hidden_act": "mish"}, "hidden_act = 'mish'"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "rope_type = 'dynamic'"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"layer_types": ["full_attention"]}, "each of the 2 layers"),
        ("phi3-long", {"head_dim": 16}, "a list of 6 numbers"),
        ("smollm3", {"use_sliding_window": True}, "use_sliding_window"),
        ("granite", {"logits_scaling": 0}, "logits_scaling = 0"),
        ("mixtral", {"num_experts_per_tok": 5}, "from 1 to the number of experts, 4"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "original_max_position_embeddings"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads"),
        ("llama", {"hidden_size": "32"}, "hidden_size"),
        ("llama", {"model_type": "mamba"}, "mamba"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("opt", {"do_layer_norm_before": False}, "do_layer_norm_before"),
        ("opt", {"word_embed_proj_dim": 16}, "word_embed_proj_dim"),
        ("gpt_neox", {"rotary_pct": 0.125}, "rotary_pct"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
    ],
)
def test_an_unimplemented_config_value_is_refused_by_name(family, change, named):
    with pytest.raises(ft.InputError, match=named):
        ft.models.decoder(CONFIGS[family] | change)


@pytest.mark.parametrize("family", CONFIGS)
def test_cached_generation_matches_transformers_without_a_cache(family, tmp_path):
    base = bundle_of(family)
    ft.save(tmp_path, base)
    prompt = tokens(1, 7)
    theirs = stock(tmp_path).generate(prompt, max_new_tokens=12, do_sample=False, use_cache=False, eos_token_id=None)
    assert ft.evaluate.generate(base.model, base.params, prompt.tolist(), 12) == theirs[:, 7:].tolist()
    cache = ft.models.Cache(torch.tensor([0]), 7)
    base.model.extend(base.params, prompt[:, :3], cache)
    assert_close(
        base.model.extend(base.params, prompt[:, 3:], cache), base.model.apply(base.params, prompt)[:, -1], 1e-5
    )


def test_sampling_follows_the_truncated_distribution():
    base = bundle_of("llama")
    shares, likeliest = (base.model.apply(base.params, torch.tensor([[5]]))[0, 0] / 0.5).softmax(0).topk(3)

    def draws(count, **settings):
        found = ft.evaluate.generate(base.model, base.params, [[5]] * count, 1, temperature=0.5, **settings)
        return [token for (token,) in found]

    found = draws(500, top_k=3)
    assert [found.count(token) / 500 for token in likeliest] == pytest.approx(shares / shares.sum(), abs=0.07)
    assert set(draws(40, top_p=float(shares[0] + shares[1] / 2))) == set(likeliest[:2].tolist())


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2"])
def test_records_that_share_a_row_do_not_see_each_other(family):
    base, ids = bundle_of(family, torch.float64), tokens(1, 12)
    layout = {"segments": torch.tensor([[0] * 5 + [1] * 7]), "positions": torch.tensor([[*range(5), *range(7)]])}
    apart = [base.model.apply(base.params, part) for part in ids.split([5, 7], 1)]
    assert_close(base.model.apply(base.params, ids, **layout), torch.cat(apart, 1))


@pytest.mark.parametrize("kernel", ["default", "onednn"])
@pytest.mark.parametrize("family", ["llama-biased", "mistral", "gpt2"])
def test_every_fast_path_at_once_matches_the_formulas(family, kernel, monkeypatch):
    """Long and wide enough for blocked attention, the chunked head and the oneDNN kernel."""
    if kernel == "onednn" and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(_kernels, "_ONEDNN_CHOSEN", kernel == "onednn")
    monkeypatch.setattr(_kernels, "_WORTHWHILE", 1)
    monkeypatch.setattr(_layers, "_LARGE_TABLE", 1)
    monkeypatch.setattr("functrain.autodiff._kernel._WORTH_A_KERNEL", 1)
    base = bundle_of(CONFIGS[family] | {"vocab_size": 9000, "n_positions": 200})
    data = ft.losses.token_batch(tokens(2, 151, vocab=9000))
    data["weights"] = torch.rand(2, 150).round(decimals=1)
    assert_close(*(gradient(base.model, base.params, data, first_order) for first_order in (True, False)), 2e-4)


def test_the_chunked_head_has_the_formulas_first_and_second_derivatives(monkeypatch):
    monkeypatch.setattr("functrain.losses._cross_entropy.LOGITS_AT_ONCE", 5000)
    monkeypatch.setattr("functrain.losses._cross_entropy._CPU_TILE", 1)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((20, 6), (700, 6))]
    targets, weights = torch.tensor([0, 255, 256, 699] * 5), torch.rand(20, dtype=torch.float64)

    def derivatives(loss):
        first, again = (torch.autograd.grad(3 * loss, inputs, retain_graph=True) for _ in range(2))
        slopes = torch.autograd.grad(loss, inputs, create_graph=True)
        return loss, first, again, torch.autograd.grad(ft.tree.inner(slopes, slopes), inputs)

    chunked = head_cross_entropy(*inputs, targets, weights)
    assert "ChunkedHead" in chunked.grad_fn.name()
    assert_close(derivatives(chunked), derivatives(cross_entropy(inputs[0] @ inputs[1].T, targets, weights)))


def test_a_target_outside_the_vocabulary_is_refused():
    base, data = bundle_of("llama"), ft.losses.token_batch(torch.tensor([[1, 2, 256]]))
    with pytest.raises(ft.InputError, match="vocabulary of 256"):
        ft.losses.next_token(base.model)(base.params, data)


@pytest.mark.parametrize("rows", [(1, 1), (3, 2)])
@pytest.mark.parametrize("onednn", [False, torch.backends.mkldnn.is_available()])
def test_the_product_of_a_few_rows_is_the_plain_one(rows, onednn, monkeypatch):
    monkeypatch.setattr(_kernels, "_ONEDNN_CHOSEN", onednn)
    monkeypatch.setattr(_kernels, "_FEW_ROWS", range(1, 17))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    x, weight, bias = torch.randn(*rows, 256), torch.randn(259, 256), torch.randn(259)
    with torch.no_grad():
        assert _kernels._is_few_rows(x, weight)
        assert_close(_kernels.affine(x, weight, bias), x @ weight.T + bias, 1e-4)
        assert _kernels.affine(x[0, :0], weight, bias).shape == (0, 259)  # as an expert that no token chose


@pytest.mark.parametrize("family", ["llama", "connectome_gpt"])
def test_the_kernels_have_true_first_and_second_derivatives(family, monkeypatch):
    monkeypatch.setattr("functrain.autodiff._kernel._WORTH_A_KERNEL", 1)
    config = bundle_of(family).model.config
    x, up, gain = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 3), (2, 3), (3,)))

    def both(x, up, gain):
        return _layers.gated(torch.nn.functional.silu, _layers.norm(config, {"n.weight": gain}, "n", x), up + gain)

    assert torch.autograd.gradcheck(both, (x, up, gain)) and torch.autograd.gradgradcheck(both, (x, up, gain))


def test_the_onednn_product_has_true_second_derivatives():
    x = torch.randn(3, 3, dtype=torch.float64, requires_grad=True)

    def second(product):
        y = x.detach().float().requires_grad_()
        return torch.autograd.grad(torch.autograd.grad(product(y, y).sin().sum(), y, create_graph=True)[0].norm(), y)

    assert_close(second(_kernels._OneDnnMatmul.apply), second(torch.mm), 1e-4)


def test_every_block_matmul_goes_through_linear():
    base, seen = bundle_of("llama", dtype=torch.float32), {}

    def recording(params, name, x):
        seen[name] = x.dtype
        return ft.models.linear(params, name, x)

    logits = replace(base.model, linear=recording, dtype=torch.bfloat16).apply(base.params, tokens())
    assert {f"{name}.weight" for name in seen} == {k for k, v in base.params.items() if "blocks" in k and v.ndim == 2}
    assert set(seen.values()) == {torch.bfloat16} and logits.dtype == torch.float32
    assert 0 < (logits - base.model.apply(base.params, tokens())).abs().max() < 0.2


def test_dropout_needs_a_key_and_keeps_the_mean():
    base, ids = bundle_of("gpt2", dropout=0.3), tokens()
    assert torch.equal(base.model.apply(base.params, ids), replace(base.model, dropout=0.0).apply(base.params, ids))
    one, same, other = (base.model.apply(base.params, ids[[0, 0]], key=ft.random.key(seed)) for seed in (0, 0, 1))
    assert torch.equal(one, same) and not torch.equal(one, other) and not torch.equal(one[0], one[1])
    dropped = ft.random.dropout(ft.random.key(0), torch.ones(300, 300), 0.3)
    assert [(dropped == 0).float().mean(), dropped.mean()] == pytest.approx([0.3, 1], abs=0.01)


def test_compiled_blocks_match_with_remat_and_uneven_widths(monkeypatch):
    monkeypatch.setattr(_kernels, "_ONEDNN_CHOSEN", torch.backends.mkldnn.is_available())
    monkeypatch.setattr(_kernels, "_WORTHWHILE", 1)
    base, key = bundle_of("llama"), ft.random.key(0)
    params = ft.axes.take(base.axes, base.params, {"mlp.1": torch.arange(21)})
    found = gradient(replace(base.model, compile=True, remat=True), params, batch(), True, key)
    assert_close(found, gradient(base.model, params, batch(), False, key), 2e-4)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m"])
def test_pretrained_logits_match_transformers(name):
    from transformers import AutoModelForCausalLM

    base = ft.load(name)
    ids = torch.tensor([base.tokenizer.encode("def add(a, b):\n    return a + b  # and 12345 héllo")])
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(ids).logits
    assert (base.model.apply(base.params, ids) - expected).abs().max() < 2e-5 * expected.abs().max()


class Doubled(ft.models.Decoder):
    def mlp(self, params, index, x):
        return 2 * super().mlp(params, index, x)


class Halved(ft.models.Decoder):
    def attention(self, params, index, x, context):
        return super().attention(params, index, x, context) / 2


class Sharpened(ft.models.Decoder):
    def head(self, params, x):
        return 3 * super().head(params, x)


class Negated(ft.models.Decoder):
    def apply(self, params, tokens, **how):
        return -super().apply(params, tokens, **how)


@pytest.mark.parametrize(
    "kind, leaves, factor",
    [(Doubled, "down", 2), (Halved, ".o.", 0.5), (Sharpened, "head", 3), (Negated, "head", -1)],
)
def test_a_subclass_counts_in_the_logits_and_in_the_loss(kind, leaves, factor):
    base, data = bundle_of("gpt_neox", torch.float64), batch()
    data["weights"][0, 4:] = 0
    same = {name: leaf * factor if leaves in name else leaf for name, leaf in base.params.items()}
    own = kind(base.model.config, remat=True)
    assert_close(own.apply(base.params, data["inputs"]), base.model.apply(same, data["inputs"]))
    assert_close(ft.losses.next_token(own)(base.params, data), ft.losses.next_token(base.model)(same, data))
    if kind is not Negated:
        assert ft.evaluate.generate(own, base.params, [[1, 2]], 6) == ft.evaluate.generate(
            base.model, same, [[1, 2]], 6
        )


@pytest.mark.parametrize("family", FAMILIES)
def test_the_layout_alone_gives_the_forward_pass(family):
    base, ids = bundle_of(family, torch.float64), tokens()
    model, params, context = base.model, base.params, base.model.context(base.params, ids)
    x = model.embed(params, ids, context)
    for block in model.layout:
        entered = x
        for branch in block.branches:
            normed = model.normed(params, branch.norm, entered if branch.parallel else x)
            assert model.axes.dims[f"{branch.writer}.weight"][1] == list(branch.axes)
            gates = model.gates(params, branch, normed).split(1, -1) if branch.router else [1]
            added = 0
            for own, gate in zip(model.experts(params, branch) if branch.router else [params], gates, strict=True):
                channels = branch.mix(own, [ft.models.linear(own, name, normed) for name in branch.readers], context)
                added = added + gate * ft.models.linear(own, branch.writer, channels)
            x = x + branch.scale * model.normed(params, branch.post_norm, added)
    assert_close(model.head(params, x), model.apply(params, ids))


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"activation": "mish"}, "activation = 'mish'; it must be one of silu"),
        ({"activation": torch.nn.Tanh}, "activation = .*; it must be one of silu"),
        ({"activation": torch.nn.PReLU()}, "a function with no weights"),
        ({"norm": "batch"}, "norm = 'batch'"),
        ({"norm": "layer", "gains": False}, "gains = False"),
        ({"kv_heads": 3}, "kv_heads = 3; it must be a divisor of the 4 heads"),
        ({"width": 32.0}, "width = 32.0; it must be a whole number"),
        ({"layers": 0}, "layers = 0"),
        ({"head_dim": 7}, "RoPE needs an even one"),
        ({"window": 0}, "window = 0"),
        ({"eps": -1.0}, "eps = -1.0"),
        ({"logit_scale": float("nan")}, "logit_scale = nan"),
        ({"embed_scale": "sqrt"}, "embed_scale = 'sqrt'"),
        ({"tied": "no"}, "tied = 'no'"),
        ({"rotary": 10_000}, "rotary = 10000"),
        ({"pattern": ((None, None, False),)}, "pattern = "),
    ],
)
def test_a_bad_value_of_a_config_is_named(change, cause):
    with pytest.raises(ft.InputError, match=cause):
        replace(ft.models.decoder("tiny-llama").config, **change)


def test_a_bad_value_of_a_configs_parts_or_of_a_decoder_is_named(tmp_path):
    base = ft.load("tiny-mixtral")
    config = base.model.config
    cases = [
        (config.rotary, {"base": 0}, "base = 0"),
        (config.rotary, {"share": 2}, "share = 2"),
        (config.mixture, {"chosen": 5}, "chosen = 5"),
        (base.model, {"dropout": 10}, "dropout = 10"),
        (base.model, {"dtype": "bfloat16"}, "dtype = 'bfloat16'"),
        (base.model, {"config": base.config}, "it must be a Config"),
    ]
    for part, change, cause in cases:
        with pytest.raises(ft.InputError, match=cause):
            replace(part, **change)
    with pytest.raises(ft.InputError, match="No family is called 'mine'"):
        ft.save(tmp_path / "m.gguf", replace(base, model=ft.models.Decoder(replace(config, family="mine"))))
