"""A model that stays on disk gives what one in memory does."""

import pytest
import torch

import functrain as ft
from functrain._runtime.paged import Paged
from helpers import CONFIGS, assert_same_bits, batch, bundle_of, read_json, tokens

SMALL = "--length 32 --calib-size 8 --eval-windows 2"
COMMANDS = {
    "quantize": f"quantize {SMALL} --max-size 60%",
    "w4a16": f"quantize {SMALL} --format w4a16",
    "compress": f"compress {SMALL} --quant-cfg INT4_AWQ_CFG",
    "shrink": f"shrink {SMALL} -k 2 --max-parameters 75% --prune-tokens 0 -t 0",
}


@pytest.fixture
def held(monkeypatch):
    """The bytes of paged leaves that are in memory at once, after each read."""
    found, alive, read = [], [], Paged.read

    def counting(leaf):
        tensor = read(leaf)
        alive[:] = [own for own in alive if not own[0].expired()]
        alive.append((torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage()), tensor.nbytes))
        found.append(sum(size for _, size in {own.cdata: (own, size) for own, size in alive}.values()))
        return tensor

    monkeypatch.setattr(Paged, "read", counting)
    monkeypatch.setattr("functrain.evaluate._generate.RESIDENT", 0)
    monkeypatch.setattr("functrain.data._general._MOST_TOKENS", 4)
    return found


@pytest.mark.parametrize(("name", "family"), [*((name, "llama") for name in COMMANDS), ("quantize", "granitemoe")])
def test_a_command_holds_a_few_blocks_and_writes_the_same_model(name, family, held, cli, corpus, tmp_path, monkeypatch):
    layers = 8 if family == "llama" else 2
    base = bundle_of(CONFIGS[family] | {"num_hidden_layers": layers, "hidden_size": 64, "intermediate_size": 96})
    ft.save(tmp_path / "source", base)
    words = (COMMANDS[name], "--model", tmp_path / "source", "--data", corpus, "--out")
    cli(*words, tmp_path / "plain")
    held.clear()
    monkeypatch.setattr("functrain_recipes.options.model.LEAST_PAGED", 0)
    if name != "shrink":
        cli(*words, tmp_path / "paged", "--stop-at 1")
    cli(*words, tmp_path / "paged")
    assert held and (family != "llama" or max(held) < 0.5 * 4 * ft.tree.size(base.params))
    plain, paged = (ft.load(tmp_path / way) for way in ("plain", "paged"))
    assert_same_bits((paged.params, paged.masks), (plain.params, plain.masks))
    plain, paged = (read_json(tmp_path / way / "summary.json") for way in ("plain", "paged"))
    for figure in ("eval/loss", "kl", "general_kl", "nonzeros", "parameters"):
        assert paged[figure] == pytest.approx(plain[figure], rel=1e-5)
    cli(*words, tmp_path / "paged")


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text", "mixtral", "connectome_gpt"])
def test_a_paged_model_outlives_its_files_and_is_never_trained(family, tmp_path):
    ft.save(tmp_path, base := bundle_of(family))
    paged, base = ft.load(tmp_path, paged=True), ft.load(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert_same_bits(paged.model.apply(paged.params, tokens()), base.model.apply(base.params, tokens()))
    assert len({str(ft.evaluate.generate(x.model, x.params, [[1, 2]], 5)) for x in (paged, base)}) == 1
    step = ft.make_step(ft.losses.next_token(paged.model), ft.optim.sgd(0.1))
    with pytest.raises(ft.InputError, match="cannot be trained"):
        step(step.init(paged.params), batch())


def test_inference_in_bfloat16_keeps_its_matrices_so_and_computes_the_same(cli, corpus, tmp_path, monkeypatch):
    ft.save(tmp_path, base := bundle_of("llama", dtype=torch.float32))
    seen, perplexity = [], ft.evaluate.perplexity
    monkeypatch.setattr(ft.evaluate, "perplexity", lambda *given: seen.append(given) or perplexity(*given))
    cli("eval --dtype bfloat16 --length 16 --windows 2 --model", tmp_path, "--data", corpus)
    model, params, _ = seen[0]
    assert params["blocks.0.up.weight"].dtype == torch.bfloat16
    assert_same_bits(model.apply(params, tokens()), model.apply(base.params, tokens()))


def test_writing_stays_within_its_room_and_gives_the_same_text(tmp_path, monkeypatch):
    ft.save(tmp_path, base := bundle_of("llama"))
    spent, extend = [], ft.models.Decoder.extend

    def counting(model, params, tokens, cache):
        logits = extend(model, params, tokens, cache)
        held = [leaf for leaf in params.values() if leaf.ndim == 2 and not isinstance(leaf, Paged)]
        spent.append(sum(leaf.nbytes for leaf in (*held, *cache._layers.values())))
        return logits

    wanted = ft.data.own_windows(ft.load(tmp_path), 8, 16)
    monkeypatch.setattr(ft.models.Decoder, "extend", counting)
    assert_same_bits(ft.data.own_windows(ft.load(tmp_path, paged=True), 8, 16, room=(room := 20_000)), wanted)
    assert room / 2 < max(spent) <= room < ft.tree.size(base.params) * 4
