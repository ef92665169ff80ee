"""General text, and text that a model samples itself."""

import json
import re
from dataclasses import replace
from importlib.resources import files

import pytest
import torch

import functrain as ft
from helpers import CONFIGS, bundle_of


def decoded(bundle, batches):
    return [bundle.tokenizer.decode(row.tolist()) for batch in batches for row in batch["inputs"]]


def test_general_text_is_the_same_for_every_model_and_fits_its_positions():
    fresh, other = ft.load("tiny-llama"), bundle_of(CONFIGS["llama"] | {"max_position_embeddings": 16})
    long, short = (decoded(bundle, ft.data.general_windows(bundle, batch_size=5)) for bundle in (fresh, other))
    assert len(set(long)) == 32 and [text[:4] for text in long] == [text[:4] for text in short]
    assert {batch["inputs"].shape[1] for batch in ft.data.general_windows(other)} == {15}
    assert ft.data.general_windows(replace(fresh, tokenizer=None)) == []


def test_no_opening_gives_away_a_passage_of_the_general_text():
    openings, passages = (
        files("functrain.data").joinpath(x).read_text("utf-8") for x in ("_openings.txt", "_general.txt")
    )
    assert not any(passage.startswith(tuple(openings.splitlines())) for passage in passages.split("\n---\n"))


def test_a_model_that_was_tuned_to_one_line_still_samples_varied_text():
    base, line = ft.load("tiny-llama"), b'{"a": 1}\0'
    step = ft.make_step(ft.losses.next_token(base.model), ft.optim.adamw(0.02))
    state, batch = step.init(base.params), ft.losses.token_batch(torch.tensor([list(b"\0" + line * 7)]))
    for _ in range(80):
        state, _ = step(state, batch)
    texts = decoded(base, ft.data.own_windows(base.at(state), 16, 64))
    assert sum(bool(re.search("[a-z]{3}", text)) for text in texts) >= 12 and len({text[:8] for text in texts}) >= 12


def test_only_sampled_tokens_are_targets_and_each_follows_the_model():
    base = bundle_of("llama")
    greedy = replace(base, params=base.params | {"final_norm.weight": 1e4 * base.params["final_norm.weight"]})
    (batch,) = ft.data.own_windows(greedy, 12, 40, batch_size=12)
    likeliest, sampled = base.model.apply(base.params, batch["inputs"]).argmax(2), batch["weights"] > 0
    assert torch.equal(batch["targets"][sampled], likeliest[sampled])
    assert not sampled[:, 0].any() and sampled.float().mean() > 0.5


@pytest.mark.hub
def test_a_chat_model_samples_conversations_in_its_template_and_documents():
    base = ft.load("tiny-llama", tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct")
    chat = base.tokenizer.stock.apply_chat_template([{"role": "user", "content": "@"}], tokenize=False)
    template = chat.partition("@")[0]
    openings = [
        base.tokenizer.stock.decode(batch["inputs"][0, : int(batch["weights"].argmax()) + 1])
        for batch in ft.data.own_windows(base, 20, 48)
    ]
    assert 5 <= sum(opening.startswith(template) for opening in openings) <= 15
    assert len({opening.removeprefix(template) for opening in openings}) >= 15


def count_passes(monkeypatch, kill_after=None):
    passes, extend = [], ft.models.Decoder.extend

    def counted(*arguments, **settings):
        if len(passes) == kill_after:
            raise KeyboardInterrupt
        passes.append(1)
        return extend(*arguments, **settings)

    monkeypatch.setattr(ft.models.Decoder, "extend", counted)
    return passes


@pytest.mark.parametrize(("change", "parts_left"), [(None, 1), ("damage", 2), ("weights", 3), ("key", 3)])
def test_sampling_goes_on_after_a_kill_and_gives_the_same_text(change, parts_left, tmp_path, monkeypatch):
    base, file = bundle_of("llama"), tmp_path / "run/self.jsonl"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        count_passes(patch, kill_after=2 * 11 + 5)
        ft.data.write_own_text(base, file, 150, 12)
    assert not file.exists()
    if change == "damage":
        part = min(file.parent.rglob("*.jsonl"))
        part.write_bytes(part.read_bytes()[:-40] + bytes(40))
    if change == "weights":
        base = replace(base, params={name: 2 * leaf for name, leaf in base.params.items()})
    key = int(change == "key")
    passes = count_passes(monkeypatch)
    ft.data.write_own_text(base, file, 150, 12, key=key)
    assert len(passes) == 11 * parts_left
    assert {entry.name for entry in file.parent.iterdir()} == {"self.jsonl", ".self.jsonl.done"}
    ft.data.write_own_text(base, tmp_path / "unbroken.jsonl", 150, 12, key=key)
    assert file.read_text() == (tmp_path / "unbroken.jsonl").read_text()


def test_a_command_that_is_killed_while_it_samples_resumes(cli, tmp_path, monkeypatch):
    command = "compress --model tiny-llama --pattern 2:4 --data self --length 12 --calib-size 100 --out"
    with monkeypatch.context() as patch:
        whole = count_passes(patch)
        cli(command, tmp_path / "unbroken")
    with monkeypatch.context() as patch:
        count_passes(patch, kill_after=15)
        cli(command, tmp_path / "run", status=130)
    rest = count_passes(monkeypatch)
    cli(command, tmp_path / "run")
    assert len(rest) == len(whole) - 11
    for name in ("self.jsonl", "self-eval.jsonl", "model/model.safetensors"):
        assert (tmp_path / "run" / name).read_bytes() == (tmp_path / "unbroken" / name).read_bytes()


def test_held_out_rows_are_sampled_in_the_same_batch_and_stay_apart(cli, tmp_path, monkeypatch):
    passes = count_passes(monkeypatch)
    cli("compress --model tiny-llama --data self --length 24 --calib-size 5 --eval-windows 3 --out", tmp_path / "run")
    assert len(passes) == 23
    texts = {name: (tmp_path / "run" / name).read_text() for name in ("self.jsonl", "self-eval.jsonl")}
    assert not set(texts["self.jsonl"].splitlines()) & set(texts["self-eval.jsonl"].splitlines())
    for name, count in (("self.jsonl", 6), ("self-eval.jsonl", 3)):
        key = ft.random.fold_in(ft.random.key(0), name)
        ft.data.write_own_text(ft.load("tiny-llama"), tmp_path / name, count, 24, key=key)
        assert (tmp_path / name).read_text() == texts[name]


def test_only_the_batches_of_a_missing_file_are_sampled_again(tmp_path, monkeypatch):
    base, files = bundle_of("llama"), {tmp_path / "a.jsonl": (70, 1), tmp_path / "b.jsonl": (3, 2)}
    ft.data.write_own_texts(base, files, 12)
    expected = (tmp_path / "b.jsonl").read_text()
    (tmp_path / "b.jsonl").unlink()
    passes = count_passes(monkeypatch)
    ft.data.write_own_texts(base, files, 12)
    assert len(passes) == 11 and (tmp_path / "b.jsonl").read_text() == expected


def test_every_command_holds_out_the_same_sampled_rows(cli, tmp_path):
    shared = "--model tiny-llama --data self --length 16 --eval-windows 6 --out"
    cli("compress --pattern 2:4 --calib-size 3", shared, tmp_path / "a")
    cli("pretrain --steps 5 --batch-size 4", shared, tmp_path / "b")
    before = [json.loads((tmp_path / run / "summary.json").read_text())["before"] for run in "ab"]
    assert before[0]["eval/windows"] == 6 and before[0]["eval/loss"] == pytest.approx(before[1]["eval/loss"], rel=1e-5)
