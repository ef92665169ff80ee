"""`quantize`, and what reads its results."""

import json
import re
import shlex
from dataclasses import replace

import gguf
import pytest
import torch

import functrain as ft
from functrain.methods._sensitivity import sensitivities
from helpers import CONFIGS, FAMILIES, batch, bundle_of, read_json, stock, tokens
from llama_cpp import EXPORTED, log_probabilities, needs_llama_cpp, run

QUICK = "--length 32 --calib-size 8 --eval-windows 2"
NARROW = CONFIGS["llama"] | {"intermediate_size": 64, "max_position_embeddings": 256}
WIDE = NARROW | {"hidden_size": 256, "intermediate_size": 256}
SERVER_FORMATS = ["w4a16", "w8a16", "fp8-dynamic", "w8a8-dynamic"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    ft.save(folder / "narrow", narrow := bundle_of(NARROW))
    ft.save(folder / "wide", ft.load(WIDE))
    windows = [ft.losses.token_batch(tokens(8, 33))]
    ft.save(folder / "sparse", ft.passes.run(narrow, windows, [ft.passes.sparsify("2:4")], progress=False))
    (folder / "records.json").write_text(json.dumps([{"instruction": f"{i}", "output": f"{i * i}"} for i in range(24)]))
    return folder


def types_in(file):
    return {x.name: x.tensor_type.name for x in gguf.GGUFReader(file).tensors if len(x.shape) == 2}


def kl(base, small, windows):
    return ft.evaluate.Reference(base.model, base.params, windows).compared(small.model, small.params)["kl"]


@needs_llama_cpp
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_pruned_to_odd_widths_runs_in_llama_cpp_as_we_evaluate_it(family, cli, corpus, tmp_path):
    base = bundle_of(EXPORTED[family])
    kept = {"mlp.0": torch.arange(29)} | ({"residual": torch.arange(27)} if base.model.config.norm == "rms" else {})
    ft.save(tmp_path / "source", replace(base, params=ft.axes.take(base.axes, base.params, kept)))
    cli("quantize --model", tmp_path / "source", QUICK, "--out", out := tmp_path / "run")
    assert "IQ4_NL" in types_in(out / "model.gguf").values() and not (out / "model").exists()
    theirs, ours = log_probabilities(out / "model.gguf", ft.load(out), corpus)
    assert (theirs - ours).abs().mean() < 0.02
    summary = read_json(out / "summary.json")
    assert summary["bytes"] == (out / "model.gguf").stat().st_size and 0 < summary["kl"] < 0.1
    assert "KL from the base model" in (out / "README.md").read_text() and (out / "Modelfile").exists()
    rows = json.loads(cli("compare", tmp_path / "source", out, "--length 32 --data", out / "self.jsonl").out)
    assert rows[1]["bytes"] == summary["bytes"] and rows[1]["kl"] == pytest.approx(summary["kl"], rel=0.7)


@pytest.mark.parametrize("type", ["q8_0", "q5_0", "q4_0", "iq4_nl", "q6_k", "q5_k", "q4_k", "q3_k", "iq4_xs"])
def test_each_type_beats_nearest_rounding_and_is_stored_as_evaluated(type, tmp_path):
    base = ft.load(WIDE | {"num_hidden_layers": 1})
    windows = ft.data.own_windows(base, 20, 64, batch_size=4)
    small = ft.quantize(base, windows[:4], chosen := ft.methods.choose_types(base, type))
    nearest = ft.passes.run(base, [], [ft.passes.quantize(chosen.types, rounding="nearest")], progress=False)
    assert kl(base, small, windows[4:]) < 0.8 * kl(base, nearest, windows[4:])
    ft.save(file := tmp_path / "m.gguf", small)
    assert file.stat().st_size == chosen.bytes
    down = next(x for x in gguf.GGUFReader(file).tensors if x.name == "blk.0.ffn_down.weight")
    assert torch.equal(torch.tensor(gguf.dequantize(down.data, down.tensor_type)), small.params["blocks.0.down.weight"])


@needs_llama_cpp
@pytest.mark.parametrize(
    "config",
    [
        WIDE | {"hidden_size": 64},
        WIDE | {"tie_word_embeddings": False},
        CONFIGS["gpt2"] | {"n_embd": 256, "n_inner": 256},
        WIDE | {"model_type": "mixtral", "hidden_size": 96, "num_local_experts": 8, "head_dim": 32},
    ],
)
def test_a_format_has_at_most_the_size_of_llama_cpps_and_nearly_all_of_it(config, tmp_path):
    base = ft.load(config | {"num_hidden_layers": 9, "n_layer": 9})
    ft.save(tmp_path / "m.gguf", base)
    # With 8 experts, llama.cpp's Q4_0 is a mixture too, and ours is not.
    plain = ["Q4_0"] * (not base.decoder.config.mixture)
    for format in ("Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", *plain, "Q8_0"):
        run("llama-quantize", tmp_path / "m.gguf", theirs := tmp_path / "q.gguf", format, 1)
        assert 0.99 < ft.methods.choose_types(base, format).bytes / theirs.stat().st_size <= 1, format


def test_the_default_is_the_best_type_of_four_bits_that_fits(models):
    found = {name: ft.methods.choose_types(ft.load(models / name)).types for name in ("wide", "narrow", "sparse")}
    assert [(own["blocks.1.up"], own["embed"]) for own in found.values()] == [
        ("q4_k", "q6_k"), ("iq4_nl", "q8_0"), ("q4_0", "q8_0"),
    ]  # fmt: skip


def test_a_size_is_spent_where_it_matters():
    base = bundle_of(NARROW)
    for name in ("o", "down"):  # so that nothing in the first block matters
        base.params[f"blocks.0.{name}.weight"] *= 1e-3
    least, most = (
        ft.methods.choose_types(base, name, keep_precision={"embed": "q8_0"}).bytes for name in ("q4_0", "q8_0")
    )
    settings = {"max_size": (least + most) // 2 + 64, "keep_precision": {"embed": "q8_0"}}
    chosen = ft.methods.choose_types(base, windows=ft.data.own_windows(base, 8, 32, batch_size=4), **settings)
    assert {type for name, type in chosen.types.items() if name.startswith("blocks.1.")} == {"q8_0"}


def test_the_knapsack_finds_what_trying_everything_finds():
    from itertools import product

    from functrain.methods._knapsack import cheapest

    generator = torch.Generator().manual_seed(0)
    sizes, costs = (torch.randint(1, 60, (5, 3), generator=generator).tolist() for _ in range(2))

    def total(table, places):
        return sum(row[place] for row, place in zip(table, places, strict=True))

    for budget in range(sum(map(min, sizes)), sum(map(max, sizes)) + 9, 7):
        best = min(total(costs, own) for own in product(range(3), repeat=5) if total(sizes, own) <= budget)
        found = cheapest(sizes, costs, budget)
        assert total(sizes, found) <= budget and total(costs, found) == best


def test_max_size_holds_with_kept_types_and_across_a_stop(cli, models, tmp_path):
    command = ["quantize --model", models / "wide", QUICK, "--max-size 0.7MB"]
    command += ["--keep-precision blocks.0.q=f16 --keep-precision '*.v=q8_0' --out"]
    planned = cli(*command, tmp_path / "whole", "--dry-run").out
    assert re.search(r"\*\.v +q8_0 +2", planned) and not list(tmp_path.iterdir())
    cli(*command, tmp_path / "whole")
    assert "between two blocks" in cli(*command, tmp_path / "stopped", "--stop-at 1").out
    for _ in range(2):
        cli(*command, tmp_path / "stopped")
    whole, types = (tmp_path / "whole/model.gguf").read_bytes(), types_in(tmp_path / "whole/model.gguf")
    assert whole == (tmp_path / "stopped/model.gguf").read_bytes() and 0.69e6 < len(whole) <= 0.7e6
    assert (types["blk.0.attn_q.weight"], types["blk.1.attn_v.weight"]) == ("F16", "Q8_0")
    kept, source = (ft.load(own).params["blocks.0.q.weight"] for own in (tmp_path / "whole", models / "wide"))
    assert torch.equal(kept, source.half().float())
    cli("export", tmp_path / "whole", "--out", tmp_path / "again.gguf")
    assert (tmp_path / "again.gguf").read_bytes() == whole


@pytest.mark.parametrize("format", SERVER_FORMATS)
def test_transformers_loads_each_server_format_and_gives_our_logits(format, cli, models, tmp_path):
    cli(
        "quantize --model",
        models / "narrow",
        QUICK,
        "--format",
        format,
        "--keep-precision blocks.1.k=f32 --out",
        tmp_path,
    )
    ours, rows = ft.load(tmp_path), tokens()
    errors = (stock(tmp_path / "model")(rows).logits - ours.model.apply(ours.params, rows)).abs().amax((1, 2))
    # Under int8 inputs, each token's largest one lies halfway between two codes. The last bit may decide a row.
    assert (errors > 1e-5).sum() <= (format == "w8a8-dynamic")
    scheme = read_json(tmp_path / "model/config.json")["quantization_config"]
    (group,) = scheme["config_groups"].values()
    ignored = [name for name in scheme["ignore"] if ".layers." in name]
    assert ignored == [f"model.layers.1.self_attn.{name}_proj" for name in "qkv"]  # vLLM fuses them
    assert group["targets"] == ["Linear"] and bool(group["input_activations"]) == format.endswith("dynamic")
    assert (group["format"] == "pack-quantized") == format.endswith("a16")


def test_a_server_format_packs_a_model_whose_layers_differ(tmp_path):
    base = bundle_of(NARROW | {"head_dim": 32})
    base = replace(
        base, params=ft.axes.take(base.axes, base.params, {"group.0": torch.arange(1), "mlp.1": torch.arange(9)})
    )
    ft.save(tmp_path, small := ft.quantize(base, [ft.losses.token_batch(tokens(8, 33))], "w4a16"))
    assert read_json(tmp_path / "config.json")["quantization_config"]["format"] == "pack-quantized"
    torch.testing.assert_close(stock(tmp_path)(tokens()).logits, small.model.apply(small.params, tokens()))


def test_only_the_zeros_that_are_meant_are_held_through_a_file(tmp_path):
    live = (torch.arange(32) % 2 == 0).expand(64, 32)
    base = bundle_of(NARROW)
    base = replace(base, params=base.params | {"blocks.0.up.weight": base.params["blocks.0.up.weight"] * live})
    small = ft.quantize(replace(base, masks={"blocks.0.up.weight": live}), [ft.losses.token_batch(tokens(8, 33))])
    ft.save(tmp_path / "m.gguf", small)
    loaded = ft.load(tmp_path / "m.gguf")
    assert list(loaded.masks) == ["blocks.0.up.weight"] and not loaded.params["blocks.0.up.weight"][~live].any()


def test_a_gguf_run_keeps_the_licence_gives_its_tokenizer_and_is_not_sparsified(cli, refused, models, tmp_path):
    ft.save(tmp_path / "source", replace(ft.load(models / "narrow"), files={"LICENSE": b"Terms"}))
    cli("quantize --model", tmp_path / "source", QUICK, "--out", small := tmp_path / "small")
    assert (small / "LICENSE").read_bytes() == b"Terms" and ft.io.load_tokenizer(small).encode("a") == [97]
    words = ("finetune --pattern 2:4 --steps 1 --model", small, "--data", models / "records.json")
    assert "would undo this model's quantization" in refused(*words, "--out", tmp_path / "t")


def test_matrices_that_vllm_fuses_share_a_whole_tensor_scale():
    scheme = ft.passes.quantize(ft.quant.Quantizer("fp8", "tensor"), rounding="nearest")
    params = ft.passes.run(bundle_of("llama"), [], [scheme], progress=False).params
    assert len({float(params[f"blocks.0.{name}.fp8_step"]) for name in ("q", "k", "v", "gate", "up")}) == 2


@pytest.mark.parametrize(
    ("model", "format"),
    [("sparse", "q4_0"), ("narrow", "iq4_nl"), ("wide", "q4_k"), ("sparse", "w4a16"), ("narrow", "w8a8-dynamic")],
)
def test_finetune_trains_on_the_grid_and_keeps_the_format_and_the_zeros(model, format, cli, models, tmp_path):
    cli("quantize --model", models / model, QUICK, "--format", format, "--out", small := tmp_path / "small")
    settings = "--steps 6 --lr 3e-3 --length 256 --no-keep-best"
    cli("finetune --model", small, "--data", models / "records.json", settings, "--out", tuned := tmp_path / "tuned")
    summary, before, after = read_json(tuned / "summary.json"), ft.load(small), ft.load(tuned)
    assert summary["eval/loss"] < summary["before"]["eval/loss"] - 0.1
    assert after.model.overlaid(after.params) == before.model.overlaid(before.params) != {}
    assert (tuned / "model.gguf").exists() == (small / "model.gguf").exists() == ("q" in format)
    old, new = (ft.quant.rounded(x.model, x.params)["blocks.0.up.weight"] for x in (before, after))
    zeros = ft.load(models / model).params["blocks.0.up.weight"] == 0
    assert not torch.equal(old, new) and not new[zeros].any() and zeros.any() == (model == "sparse")


@pytest.mark.parametrize(
    ("model", "arguments", "cause"),
    [
        (
            "narrow",
            "--format q4_k",
            "rows of 32, and q4_k needs a multiple of 256. It can take: q8_0, q5_0, iq4_nl, q4_0",
        ),
        ("sparse", "--format iq4_nl", "iq4_nl has no zero. It can take: q8_0, q5_0, q4_0"),
        ("narrow", "--format q4", "There are: q8_0"),
        ("narrow", "--format q8_0 --max-size 20KB", "above --max-size"),
        ("narrow", "--format w8a16 --max-size 1GB", "one size"),
        ("narrow", "--max-size big", "not a size"),
        ("narrow", "--max-size 1KB", "cannot get there"),
        ("narrow", "--keep-precision embed", "GLOB=NAME"),
        ("narrow", "--keep-precision lm_head=q8_0", "No matrix matches 'lm_head'"),
        ("narrow", "--format w4a16 --keep-precision '*.q=q8_0'", "goes with: w4a16"),
        ("narrow", "--keep-precision '*=f16'", "No matrix is left"),
        ("tiny-gpt2", "--format w4a16", "cannot hold a gpt2"),
        ("tiny-llama", "--format w4a16", "rows of 48"),
        ("tiny-mistral", "", "sliding window"),
    ],
)
def test_mistakes_are_refused_before_any_work(model, arguments, cause, refused, models, tmp_path):
    model = model if model.startswith("tiny") else models / model
    assert cause in refused("quantize --model", model, arguments, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_size_that_is_too_small_names_the_smallest_and_a_shrink_that_gets_there(cli, refused, tmp_path):
    ft.save(source := tmp_path / "source", ft.load(WIDE | {"num_hidden_layers": 4}))
    message = refused("quantize --model", source, "--max-size 330KB --out", tmp_path / "q")
    smallest, command = re.search(r"is ([\d.]+MB),.* functrain (shrink .*)", message).groups()
    cli("quantize --model", source, "--max-size", smallest, "--dry-run")
    cli(shlex.join(shlex.split(command)), "-k 1 -m prune --length 32 --calib-size 4 -n 2 --out", tmp_path / "s")
    cli("quantize --model", tmp_path / "s", QUICK, "--max-size 330KB --out", tmp_path / "q")
    assert (tmp_path / "q/model.gguf").stat().st_size <= 330_000


@pytest.mark.parametrize("format", ["w4a16", "w8a16", "fp8-dynamic"])
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_transformers_loads_a_mixture_in_a_server_format(family, format, tmp_path):
    base = bundle_of(CONFIGS[family] | {"intermediate_size": 64, "moe_intermediate_size": 64})
    small = ft.quantize(base, [ft.losses.token_batch(tokens(8, 33, seed)) for seed in range(4)], format)
    ft.save(tmp_path, small)
    assert "quantization_config" in read_json(tmp_path / "config.json")
    padded = ft.methods.prepared(base, ft.methods.choose_types(base, format))
    assert torch.equal(small.params["blocks.0.router.weight"], padded.params["blocks.0.router.weight"])
    theirs, ours = stock(tmp_path)(tokens()).logits, small.model.apply(small.params, tokens())
    assert (theirs - ours).abs().median() < (1e-5 if "a16" in format else 0.05)


@pytest.mark.parametrize(("model", "format"), [("tiny-mixtral", "w8a8-dynamic"), ("tiny-granitemoe", "w4a16")])
def test_a_server_format_that_cannot_hold_the_experts_is_refused(model, format, refused, tmp_path):
    assert ". Use " in refused("quantize --model", model, "--format", format, "--out", tmp_path)


def test_a_multiplier_of_the_embedding_counts_as_larger_rows_would():
    scaled, plain = (
        bundle_of(CONFIGS["granite"] | {"tie_word_embeddings": False, "embedding_multiplier": x}) for x in (3.0, 1.0)
    )
    plain = replace(plain, params=scaled.params | {"embed.weight": 3 * scaled.params["embed.weight"]})
    found, expected = (sensitivities(own.model, own.params, [batch()], False) for own in (scaled, plain))
    assert found == pytest.approx(expected, rel=1e-3)
