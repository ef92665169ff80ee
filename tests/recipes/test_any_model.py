"""The commands on models that the decoder does not compute."""

import json

import pytest
import torch

import functrain as ft
from helpers import assert_close, assert_same_bits, read_json, rows_of, tokens, untimed
from wrapped_families import published, stock

SHORT = "--length 24 --batch-size 2 --eval-windows 2"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    families = ("qwen3_5_moe", "gemma4", "granitemoehybrid", "lfm2")
    return {family: published(family, tmp_path_factory.mktemp(family)) for family in families}


def assert_transformers_agrees(folder):
    bundle = ft.load(folder)
    assert_close(stock(folder)(input_ids=tokens()).logits, bundle.model.apply(bundle.params, tokens()), 1e-4)


@pytest.mark.parametrize(
    ("family", "command", "flags"),
    [
        ("qwen3_5_moe", "finetune", "--lora-rank 2 --lr 1e-2 --probes expert_load"),
        ("gemma4", "finetune", "--lr 1e-3 --remat --teacher self --add-tokens <tool>"),
        ("granitemoehybrid", "diagnose", "--optimizer muon --lr 1e-3 --probes sharpness@4"),
        ("lfm2", "pretrain", "--lr 1e-3 --dtype bfloat16"),
    ],
)
def test_a_stopped_run_resumes_to_the_same_bits(cli, corpus, folders, tmp_path, family, command, flags):
    arguments = (command, "--model", folders[family], "--data", corpus, "--steps 4", SHORT, flags, "--out")
    cli(*arguments, tmp_path / "whole")
    cli(*arguments, tmp_path / "broken", "--stop-at 2")
    cli(*arguments, tmp_path / "broken")
    assert untimed(rows_of(tmp_path / "broken")) == untimed(rows_of(tmp_path / "whole"))
    assert_same_bits(ft.load(tmp_path / "broken").params, ft.load(tmp_path / "whole").params)
    assert_transformers_agrees(tmp_path / "whole" / "model")
    losses = [row["eval/loss"] for row in rows_of(tmp_path / "whole") if "eval/loss" in row]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4"])
def test_compress_on_sampled_text_resumes_and_is_compared(cli, folders, corpus, tmp_path, family):
    arguments = ("compress --model", folders[family], "--data self --calib-size 4 --pattern 2:4", SHORT, "--out")
    cli(*arguments, tmp_path / "whole")
    cli(*arguments, tmp_path / "broken", "--stop-at 3")  # Gemma 4's last block takes its keys from the second.
    cli(*arguments, tmp_path / "broken")
    sparse = ft.load(tmp_path / "whole")
    assert_same_bits(ft.load(tmp_path / "broken").params, sparse.params)
    for name in sparse.model.in_blocks:
        assert (sparse.params[f"{name}.weight"].view(-1, 4) != 0).sum(1).max() == 2
    assert_transformers_agrees(tmp_path / "whole" / "model")

    out = cli("compare", folders[family], tmp_path / "whole", "--data", corpus, "--length 24 --out", tmp_path / "c")
    original, compressed = json.loads(out.out)
    assert original["kl"] < 1e-6 < compressed["kl"]


def test_generate_prints_what_transformers_samples_greedily(cli, folders):
    folder = folders["granitemoehybrid"]
    tokenizer = ft.load(folder).tokenizer
    prompt = tokenizer.encode("the cat")
    expected = stock(folder).generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[0].tolist()
    out = cli("generate --model", folder, "--prompt 'the cat'", "--max-new-tokens 6 --temperature 0").out
    assert out == tokenizer.decode(expected) + "\n"


def test_wrap_gives_the_decoders_result_through_transformers_code(cli, corpus, tmp_path):
    ft.save(tmp_path / "llama", ft.load("tiny-llama"))
    arguments = ("compress --model", tmp_path / "llama", "--data", corpus, "--calib-size 8", SHORT, "--out")
    cli(*arguments, tmp_path / "decoder")
    cli(*arguments, tmp_path / "wrapped", "--wrap")
    assert read_json(tmp_path / "wrapped" / "config.json")["options"]["wrap"]
    # A near tie in a later mask may fall either way, so the first block's weights are compared, and then the whole.
    wrapped, decoder = (ft.load(tmp_path / side) for side in ("wrapped", "decoder"))
    assert_close(wrapped.model.block_leaves(wrapped.params, 0), decoder.model.block_leaves(decoder.params, 0), 5e-4)
    kls = [read_json(tmp_path / side / "summary.json")["kl"] for side in ("wrapped", "decoder")]
    assert kls[0] == pytest.approx(kls[1], rel=0.05)


def test_connectome_runs_its_generations(cli, corpus, folders, tmp_path):
    cli(
        "connectome --model",
        folders["lfm2"],
        "--data",
        corpus,
        "--steps 2 --num-generations 2",
        SHORT,
        "--out",
        tmp_path,
    )
    pruned = ft.load(tmp_path)
    assert (pruned.params["blocks.0.feed_forward.w1.weight"] == 0).any()
    assert_transformers_agrees(tmp_path / "model")
