"""`compare`, `--data self`, and the figures with which a run tells its damage."""

import json
import math
import re
from dataclasses import replace

import pytest
import torch

import functrain as ft
from helpers import CONFIGS, assert_same_bits, bundle_of, plots_of, read_json, stock


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, base = tmp_path_factory.mktemp("models"), bundle_of("llama")
    ft.save(folder / "base", base)
    ft.save(
        folder / "<b>small", ft.passes.run(base, [], [ft.passes.narrow({"mlp": 32}, "magnitude")]), dtype="bfloat16"
    )
    return folder


def measured(reference, model, ids):
    """By transformers and torch.distributions."""
    with torch.no_grad():
        p, q = (stock(folder, dtype=torch.float32)(ids[:, :-1]).logits for folder in (reference, model))
    kl = torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=x) for x in (p, q))).mean()
    loss = torch.nn.functional.cross_entropy(q.flatten(0, 1), ids[:, 1:].flatten())
    return {
        "perplexity": float(loss.exp()),
        "kl": float(kl),
        "top1_agreement": float((p.argmax(2) == q.argmax(2)).float().mean()),
    }


def test_compare_gives_the_figures_of_transformers_in_chunks_and_a_page(models, cli, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("functrain.evaluate._divergence.COMPARED_LOGITS", 256 * 7)
    names, page = [models / "base", models / "<b>small", models / "base"], tmp_path / "page.html"
    printed = cli(
        "compare", *names, "--data", corpus, "--length 20 --windows 5 --batch-size 2 --prompts '<i>x' --out", page
    )
    ids = torch.tensor(list(corpus.read_bytes()[:100])).view(5, 20)
    for row, name in zip(json.loads(printed.out), names, strict=True):
        size = {"bytes": (name / "model.safetensors").stat().st_size, "parameters": stock(name).num_parameters()}
        assert row.pop("model") == str(name) and row == pytest.approx(
            size | measured(names[0], name, ids), rel=1e-4, abs=1e-7
        )
    assert "top1_agreement" in printed.err and list(plots_of(page)) == ["Size against KL"]
    text = page.read_text()
    assert "&lt;b&gt;small" in text and "&lt;i&gt;x" in text and "<b>" not in text and "<i>" not in text


def test_compare_takes_an_architecture_that_the_decoder_lacks(models, cli, corpus, tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {
        "vocab_size": 256,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    AutoModelForCausalLM.from_config(AutoConfig.for_model("phi", **sizes)).save_pretrained(tmp_path)
    ids = torch.tensor(list(corpus.read_bytes()[:40])).view(2, 20)
    for pair in ((tmp_path, models / "base"), (models / "base", tmp_path)):
        row = json.loads(cli("compare", *pair, "--tokenizer bytes --length 20 --windows 2 --data", corpus).out)[1]
        assert row["kl"] == pytest.approx(measured(*pair, ids)["kl"], rel=1e-4)


@pytest.mark.hub
def test_compare_names_the_difference_between_tokenizers(refused, tmp_path):
    for name, tokenizer in (("a", "openai-community/gpt2"), ("b", "HuggingFaceTB/SmolLM2-135M")):
        ft.save(tmp_path / name, ft.load("tiny-llama", tokenizer=tokenizer))
    assert "the id 0 is '!' in the first and '<|endoftext|>'" in refused(
        "compare --length 4", tmp_path / "a", tmp_path / "b"
    )
    assert "the first has 256 tokens" in refused("compare --length 4 tiny-llama", tmp_path / "a")


def test_compare_refuses_before_any_work(models, refused, tmp_path):
    (tmp_path / "mine.html").write_text("mine")
    assert "at least one model" in refused("compare", models / "base")
    assert "no model" in refused("compare --length 8", models / "base", tmp_path / "nothing")
    assert "64 positions" in refused("compare --length 100 --windows 1 mini-llama tiny-llama")
    assert "not a functrain report" in refused("compare tiny-llama tiny-gpt2 --out", tmp_path / "mine.html")


def test_own_text_follows_the_models_distribution_and_its_key():
    base = bundle_of(CONFIGS["llama"] | {"vocab_size": 6})
    (found,) = ft.data.own_windows(base, 4000, 3, batch_size=4000)
    chances = base.model.apply(base.params, torch.stack([torch.zeros(6).long(), torch.arange(6)], 1)).softmax(-1)
    shares = (found["targets"][:, 0] * 6 + found["targets"][:, 1]).bincount(minlength=36).view(6, 6) / 4000
    assert (shares - chances[0, 0, :, None] * chances[:, 1]).abs().max() < 0.02
    assert torch.equal(ft.data.own_windows(base, 70, 3, batch_size=70)[0]["targets"], found["targets"][:70])
    assert not torch.equal(ft.data.own_windows(base, 70, 3, key=1, batch_size=70)[0]["targets"], found["targets"][:70])


def test_own_windows_end_once_enough_is_written():
    base = ft.load("tiny-llama")
    (whole,), (short,) = (ft.data.own_windows(base, 1, 20, most_written=most) for most in (50, 5))
    assert whole["targets"].shape == (1, 19) and short["targets"].shape == (1, 5)


def test_a_run_keeps_its_own_text_and_resumes_on_it(models, cli, tmp_path):
    command = (
        f"shrink --model {models}/base -s 50 -k 1 -l 16 -n 2 --calib-size 4 --steps 4 --teacher self -d self --out"
    )
    cli(command, tmp_path / "unbroken")
    cli(command, tmp_path / "run", "--stop-at 2")
    assert "samples" not in cli(command, tmp_path / "run").err
    assert_same_bits(ft.load(tmp_path / "run").params, ft.load(tmp_path / "unbroken").params)
    cli(command, tmp_path / "other", "--seed 1 --stop-at 1")
    kept = [(tmp_path / name / "self.jsonl").read_text() for name in ("run", "unbroken", "other")]
    assert kept[0] == kept[1] != kept[2] and {len(json.loads(line)["input_ids"]) for line in kept[0].splitlines()} == {
        16
    }
    scored = json.loads(cli("eval --data self --length 16 --model", models / "base").out)
    compared = json.loads(cli("compare --length 16", models / "base", tmp_path / "run").out)
    assert scored["windows"] == 16 and compared[0]["perplexity"] == pytest.approx(scored["perplexity"])


def test_a_later_fine_tune_gets_as_much_own_text_as_it_reads(models, cli, tmp_path):
    cli(f"shrink --model {models}/base -s 50 -k 1 -l 16 -n 2 --calib-size 4 -d self -m prune --out", tmp_path)
    assert float(re.search(r"makes (\S+) passes", cli("shrink -m ft --steps 20 --out", tmp_path).err)[1]) <= 1


@pytest.mark.parametrize(
    "command",
    [
        "prune-train --steps 4 --calib-size 8",
        "shrink -s 50 -k 1 --steps 2 --calib-size 4 --export-dtype bfloat16",
        "compress --calib-size 4 --pattern 1:4",
        "connectome --steps 1 --batch-size 2 --num-generations 1",
    ],
)
def test_a_run_ends_with_its_kl_from_the_source_as_stored(command, models, cli, corpus, tmp_path):
    other, run = tmp_path / "other.txt", tmp_path / "run"
    other.write_text(corpus.read_text().upper())
    printed = cli(
        command,
        "--length 20 --eval-windows 3 --model",
        models / "base",
        "--data",
        corpus,
        "--eval-data",
        other,
        "--out",
        run,
    )
    summary, card = read_json(run / "summary.json"), (run / "model/README.md").read_text()
    expected = measured(models / "base", run / "model", torch.tensor(list(other.read_bytes()[:60])).view(3, 20))
    assert (summary["kl"], summary["top1_agreement"]) == pytest.approx(
        (expected["kl"], expected["top1_agreement"]), rel=1e-4
    )
    (general,) = ft.data.general_windows(ft.load(models / "base"), batch_size=32)
    ids = torch.cat([general["inputs"][:, :1], general["targets"]], 1)
    assert summary["general_kl"] == pytest.approx(measured(models / "base", run / "model", ids)["kl"], rel=1e-4)
    assert f"{summary['general_kl']:.4f}" in printed.out and "general_kl" in (run / "report.html").read_text()
    assert ("badly damaged" in printed.out) == (summary["general_kl"] > 0.5)
    stored = {"KL from the base model, general text": summary["general_kl"]}
    stored |= {"bytes as stored": (run / "model/model.safetensors").stat().st_size}
    assert all(f"    {name}: {value}\n" in card for name, value in stored.items())
    assert float(re.search("loss as stored: (.*)", card)[1]) == pytest.approx(
        math.log(expected["perplexity"]), rel=1e-5
    )


@pytest.mark.parametrize("data", ["text", "self"])
def test_quantize_has_each_model_read_the_held_out_rows_once(data, cli, corpus, tmp_path, monkeypatch):
    ft.save(source := tmp_path / "source", bundle_of(CONFIGS["llama"] | {"hidden_size": 64, "intermediate_size": 96}))
    runs, hidden = [], ft.models.Decoder.hidden
    monkeypatch.setattr(ft.models.Decoder, "hidden", lambda *given, **how: runs.append(1) or hidden(*given, **how))
    monkeypatch.setattr(ft.evaluate, "latency", lambda *given: 1.0)
    command = "quantize --format q4_0 --length 20 --calib-size 4 --eval-windows 3 --batch-size 3 --model"
    printed = cli(command, source, "--data", corpus if data == "text" else data, "--out", tmp_path / "run")
    summary = read_json(tmp_path / "run/summary.json")
    # Each model takes one batch of held-out rows, and two of general text.
    assert len(runs) == 6 and "llama-server -m" in printed.out
    assert summary["general_kl"] != summary["kl"]


def test_quantize_reports_the_losses_of_eval(cli, corpus, tmp_path):
    ft.save(source := tmp_path / "source", bundle_of(CONFIGS["llama"] | {"hidden_size": 64, "intermediate_size": 96}))
    (other := tmp_path / "other.txt").write_text(corpus.read_text().upper())
    sizes = "--length 20 --calib-size 4 --eval-windows 3 --data"
    cli("quantize --format q4_0", sizes, corpus, "--eval-data", other, "--model", source, "--out", tmp_path / "run")
    summary = read_json(tmp_path / "run/summary.json")
    for figures, model in ((summary["before"], source), (summary, tmp_path / "run/model.gguf")):
        scored = json.loads(cli("eval --length 20 --windows 3 --data", other, "--model", model).out)
        assert {name: figures[f"eval/{name}"] for name in scored} == pytest.approx(scored, rel=1e-5)
    assert summary["eval/loss"] != pytest.approx(summary["before"]["eval/loss"], rel=1e-4)


def test_compare_reads_records_beside_a_column_of_text_as_eval_does(models, cli, tmp_path):
    rows = [{"instruction": f"Add {n}.", "output": str(2 * n), "text": f"{n} and {n} " * 20} for n in range(4)]
    (data := tmp_path / "rows.json").write_text(json.dumps(rows))
    (base := tmp_path / "base").mkdir()
    ft.save(base, bundle_of(CONFIGS["llama"] | {"max_position_embeddings": 256}))
    scored = json.loads(cli("eval --no-rouge --data", data, "--model", base).out)
    compared = json.loads(cli("compare", base, base, "--data", data).out)
    assert compared[0]["perplexity"] == pytest.approx(scored["perplexity"], rel=1e-5)


def test_a_card_names_a_base_model_on_the_hub_in_its_front_matter(tmp_path):
    card = b"---\nlicense: mit\nbase_model:\n- some/ancestor\ntags:\n- chat\n---\n# Theirs\n"
    base = replace(ft.load("tiny-llama"), files={"README.md": card})
    step = ft.make_step(ft.losses.next_token(base.model), ft.optim.sgd(0.1))
    source = ft.data.from_batches([ft.losses.token_batch(torch.arange(8)[None])])
    ft.fit(
        step,
        step.init(base.params),
        source,
        steps=1,
        out=tmp_path,
        bundle=base,
        config={"model": "owner/name"},
        report=False,
    )
    from huggingface_hub import ModelCard

    found = ModelCard.load(tmp_path / "model/README.md")
    assert (
        found.data.to_dict() == {"base_model": "owner/name", "license": "mit", "tags": ["chat"]}
        and "# Theirs" in found.text
    )


def test_a_report_keeps_evaluation_sets_apart(cli, corpus, tmp_path):
    (tmp_path / "other.txt").write_text(corpus.read_text().upper())
    for name, flags in {"first": "", "second": "--lr 0.01", "third": f"--eval-data {tmp_path}/other.txt"}.items():
        cli(
            "pretrain --model tiny-llama --steps 2 --length 16 --batch-size 2",
            flags,
            "--data",
            corpus,
            "--out",
            tmp_path / name,
        )
    same = plots_of(ft.run.report([tmp_path / "first", tmp_path / "second"], tmp_path / "same.html"))
    assert "second: eval/loss" in same["Loss"]
    plots = plots_of(ft.run.report([tmp_path / name for name in ("first", "second", "third")], tmp_path / "all.html"))
    one = plots["eval/loss, evaluation set 1"]
    assert (
        "eval/loss" not in plots["Loss"]
        and "second" in one
        and "third" not in one
        and "eval/loss, evaluation set 2" in plots
    )


def test_compare_says_that_it_does_not_stream_records(models, cli, tmp_path):
    (data := tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "One", "completion": " two"}))
    printed = cli("compare", models / "base", models / "base", "--streaming --data", data)
    assert printed.err.count("--streaming has no effect") == 1


def test_compress_starts_from_the_same_loss_whether_or_not_it_can_page(models, cli, corpus, tmp_path, monkeypatch):
    def before(model, out):
        how = "compress --quant-cfg INT8_DEFAULT_CFG --sparse-fmt dense --length 20 --calib-size 4 --eval-windows 3"
        cli(how, "--data", corpus, "--model", model, "--out", tmp_path / out)
        return read_json(tmp_path / out / "summary.json")["before"]["eval/loss"]

    before(models / "base", "quantized")
    paged = before(tmp_path / "quantized", "paged")
    monkeypatch.setattr("functrain_recipes.options.model.Loader.can_page", lambda loader: False)
    assert paged == pytest.approx(before(tmp_path / "quantized", "whole"), abs=2e-6)
