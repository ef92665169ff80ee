"""Law 6, and model folders in and out."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import functrain as ft
from helpers import CONFIGS, REFERENCE, assert_close, assert_same_bits, bundle_of, snapshot, stock, tokens

UNEVEN = [("mlp.0", place) for place in range(0, 48, 2)] + [("mlp.1", place) for place in range(8)]


def cut(base, units):
    step = ft.make_step(ft.losses.next_token(base.model), ft.optim.sgdm(0.1))
    return ft.prune.cut(base.axes, step.init(base.params), units)


@pytest.mark.parametrize("residual", [0, 3, 8])
@pytest.mark.parametrize("family", CONFIGS)
def test_6_masked_shrunk_and_exported_logits_are_the_same(family, residual, tmp_path):
    base = bundle_of(family)
    others = [("residual", 3 * place) for place in range(residual)]
    if base.model.config.norm == "layer":
        others = [("kv_heads.0", 1)] * (residual > 0) + [("kv_heads.1", 2)] * (residual > 3)
    others += (
        [(axis, 1 + place) for place, axis in enumerate(base.axes.of_kind("experts"))] if base.model.routers else []
    )
    masked = cut(base, [unit for unit in UNEVEN + others if unit[0].split(".")[0] not in base.axes.uncuttable])
    shrunk, expected = ft.prune.slice_dead(base.axes, masked), base.model.apply(masked.params, tokens())
    assert_close(base.model.apply(shrunk.params, tokens()), expected, 2e-5)
    ft.save(tmp_path / "masked", base.at(masked))
    ft.save(tmp_path / "shrunk", base.at(shrunk))
    assert list(snapshot(tmp_path / "masked").values()) == list(snapshot(tmp_path / "shrunk").values())

    theirs, again = stock(tmp_path / "shrunk"), ft.load(tmp_path / "shrunk")
    assert_close(theirs(tokens()).logits, expected, 2e-5)
    assert_close(again.model.apply(again.params, tokens()), expected, 2e-5)
    assert ft.tree.map(torch.Tensor.size, again.params) == ft.tree.map(torch.Tensor.size, shrunk.params)
    tied = theirs.get_output_embeddings().weight is theirs.get_input_embeddings().weight
    assert tied == base.model.config.tied == ("head.weight" not in again.params)

    twice = cut(again, [("mlp.1", 0)] + [("residual", 1)] * ("residual" not in base.axes.uncuttable))
    ft.save(tmp_path / "twice", again.at(twice))
    assert_close(stock(tmp_path / "twice")(tokens()).logits, again.model.apply(twice.params, tokens()), 2e-5)


def test_a_width_that_the_heads_do_not_divide_loads_with_transformers_alone(tmp_path):
    sizes = {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3}
    ft.save(tmp_path / "source", bundle_of(CONFIGS["llama3-untied"] | sizes))
    for name in ("LICENSE", "generation_config.json"):
        (tmp_path / "source" / name).write_text('{"max_length": 9}')
    base = ft.load(tmp_path / "source")
    state = cut(base, UNEVEN + [("residual", place) for place in range(8)])
    shutil.rmtree(tmp_path / "source")
    ft.save(tmp_path / "model", base.at(state), shard_bytes=100_000)
    text = "héllo <0x00> Ā\n"
    torch.save(base.model.apply(state.params, torch.tensor([list(text.encode())])), tmp_path / "logits.pt")
    script = f"""
import sys, torch
sys.modules["functrain"] = None
from transformers import AutoModelForCausalLM, AutoTokenizer
model, tokenizer = AutoModelForCausalLM.from_pretrained("model"), AutoTokenizer.from_pretrained("model")
assert (model.config.hidden_size, model.config.head_dim, model.config.sliding_window) == (64, 8, None)
assert model.generation_config.max_length == 9 and tokenizer.eos_token_id == 0
ids = tokenizer({text!r}, return_tensors="pt").input_ids
assert tokenizer.decode(ids[0]) == {text!r}
torch.testing.assert_close(model(ids).logits, torch.load("logits.pt"), atol=1e-4, rtol=1e-4)
assert torch.equal(*(model.generate(ids, max_new_tokens=8, use_cache=cache) for cache in (True, False)))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (tmp_path / "model/LICENSE").exists() and (tmp_path / "model/model.safetensors.index.json").exists()


@pytest.mark.hub
def test_a_real_tokenizer_survives_the_change_to_mistral(tmp_path):
    from transformers import AutoTokenizer

    name, text = "HuggingFaceTB/SmolLM2-135M", "def f(x):\n\t  return x +  12345 # héllo"
    base = replace(bundle_of(CONFIGS["llama"] | {"vocab_size": 49152}), tokenizer=ft.io.load_tokenizer(name))
    ft.save(tmp_path, base.at(cut(base, [("residual", 0)])))
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "mistral"
    expected = AutoTokenizer.from_pretrained(name)(text).input_ids
    assert (
        AutoTokenizer.from_pretrained(tmp_path)(text).input_ids == ft.load(tmp_path).tokenizer.encode(text) == expected
    )


def test_an_export_has_the_sources_type_unless_told_otherwise(tmp_path):
    ft.save(tmp_path / "half", bundle_of("llama"), dtype="bfloat16")
    base = ft.load(tmp_path / "half")
    assert {leaf.dtype for leaf in base.params.values()} == {torch.float32}
    ft.save(tmp_path / "again", base)
    assert stock(tmp_path / "again").dtype == torch.bfloat16
    with pytest.raises(ft.InputError, match="not an empty folder"):
        ft.save(tmp_path / "again", base, dtype="float32")
    with pytest.raises(ft.InputError, match="not finite in float16"):
        ft.save(tmp_path / "big", replace(base, params=ft.tree.scale(1e6, base.params)), dtype="float16")


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (
            lambda f: (f / "model.safetensors").write_bytes((f / "model.safetensors").read_bytes()[:999]),
            "model.safetensors",
        ),
        (lambda f: (f / "model.safetensors").unlink(), "holds no weights"),
        (lambda f: (f / "config.json").write_text("{"), "config.json"),
        (lambda f: (f / "config.json").write_text(json.dumps(CONFIGS["llama"] | {"num_hidden_layers": 1})), "layers.1"),
        (lambda f: (f / "config.json").write_text(json.dumps(CONFIGS["llama3-untied"])), "lack lm_head.weight"),
        (lambda f: (f / "functrain.json").write_text('{"format": 1, "widths": {"mlp.0": 3}}'), "no longer describes"),
        (lambda f: (f / "functrain.json").write_text('{"format": 99}'), "Upgrade"),
    ],
)
def test_a_damaged_folder_is_named(damage, named, tmp_path):
    ft.save(tmp_path, bundle_of("llama"))
    damage(tmp_path)
    with pytest.raises(ft.InputError, match=named):
        ft.load(tmp_path)


def test_init_from_reads_transformers_layout(tmp_path):
    expected, weights = ft.load(REFERENCE / "tiny-gpt2"), stock(REFERENCE / "tiny-gpt2").state_dict()
    torch.save({"model": {f"_orig_mod.module.{name}": leaf for name, leaf in weights.items()}}, tmp_path / "wrapped.pt")
    bare = load_file(REFERENCE / "tiny-gpt2/model.safetensors")
    save_file({name.removeprefix("transformer."): leaf for name, leaf in bare.items()}, tmp_path / "bare.safetensors")
    for name in ("wrapped.pt", "bare.safetensors"):
        assert_same_bits(ft.load("tiny-gpt2", init_from=tmp_path / name).params, expected.params)


def test_init_from_reads_mingpts_layout_with_its_own_head_and_vocabulary(cli, refused, corpus, tmp_path):
    ft.save(tmp_path / "source", bundle_of(CONFIGS["gpt2"] | {"tie_word_embeddings": False, "vocab_size": 300}))
    theirs = stock(tmp_path / "source")
    weights = {name: leaf.T if ".c_" in name and leaf.ndim == 2 else leaf for name, leaf in theirs.state_dict().items()}
    torch.save(weights | {"transformer.h.0.attn.bias": torch.ones(1, 1, 64, 64)}, tmp_path / "mingpt.pt")
    given = ("--init-from", tmp_path / "mingpt.pt", "--data", corpus, "--steps", 1, "--lr", 0, "--length", 16)
    cli("diagnose", "--model", "tiny-gpt2", *given, "--out", tmp_path / "run")
    assert_close(stock(tmp_path / "run/model")(tokens()).logits, theirs(tokens()).logits, 1e-5)
    assert ft.load_checkpoint(tmp_path / "run").model.vocab == 300

    message = refused("diagnose", "--model", "mini-gpt2", *given, "--out", tmp_path / "other")
    assert "transformer.wte.weight has shape (300, 32) in the file, and (300, 128) in the model" in message
    torch.save(theirs, tmp_path / "mingpt.pt")
    assert "more than tensors" in refused("diagnose", "--model", "tiny-gpt2", *given, "--out", tmp_path / "other")


def test_overwriting_a_model_keeps_what_its_owner_added(tmp_path):
    base = bundle_of("connectome_gpt")
    ft.save(tmp_path, base, shard_bytes=50_000)
    (tmp_path / "figures").mkdir()
    for name in ("README.md", "figures/loss.png"):
        (tmp_path / name).write_text("mine")
    ft.save(tmp_path, base, overwrite=True)
    assert (tmp_path / "README.md").read_text() == (tmp_path / "figures/loss.png").read_text() == "mine"
    assert [file.name for file in tmp_path.glob("model*")] == ["model.safetensors"]


def test_overwriting_a_model_keeps_a_backup_of_its_weights(tmp_path):
    ft.save(tmp_path, bundle_of("llama"))
    (tmp_path / "model-best.safetensors").write_bytes(b"mine")
    (tmp_path / "model.safetensors.bak").write_bytes(b"mine")
    ft.save(tmp_path, bundle_of("llama"), overwrite=True)
    assert (tmp_path / "model-best.safetensors").exists() and (tmp_path / "model.safetensors.bak").exists()


def test_the_current_folder_is_not_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ft.InputError, match="the current folder"):
        ft.save(".", bundle_of("llama"))
