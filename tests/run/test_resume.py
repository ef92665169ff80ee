"""Law 2, checkpoints and the run folder."""

import json
import os
import shutil
import signal
import subprocess
import sys
from collections import OrderedDict, deque
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

import functrain as ft
from helpers import (
    FAMILIES,
    REFERENCE,
    assert_close,
    assert_same_bits,
    batch,
    bundle_of,
    read_json,
    rows_of,
    snapshot,
    untimed,
)

RUNS = {
    "pruning a Llama": "prune-train --model tiny-llama --weight-decay 0.1 --random-scaling --probes cosines "
    "--neuron-prune-steps 2 --neuron-prune-number 9 --residual-prune-steps 3 --residual-prune-number 2",
    "GPT-2 with dropout, on a stream": "diagnose --model tiny-gpt2 --dropout 0.1 --random-scaling --streaming "
    "--eval-windows 4 --max-token-share 0.28 --probes smoothness@2 gradient_noise@5 --micro-batch-size 10",
}


@pytest.mark.parametrize("name", RUNS)
def test_2_resuming_in_a_new_process_gives_the_same_bits(name, cli, corpus, tmp_path):
    """4 + 4 + 4 steps, which stop between two cuts and cross an epoch's end."""
    command = [*RUNS[name].split(), "--data", corpus, "--steps", 12, "--batch-size", 20, "--length", 32]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    cli(*command, "--out", whole)
    assert "Stopped and saved at step 4" in cli(*command, "--out", broken, "--stop-at", 4).out
    assert not (broken / "model").exists()
    subprocess.run(
        [sys.executable, "-m", "functrain_recipes", *map(str, command), "--out", broken, "--stop-at=8"], check=True
    )
    assert "from step 8" in cli(*command, "--out", broken).err

    assert_same_bits(ft.load_checkpoint(broken).state, ft.load_checkpoint(whole).state)
    assert untimed(rows_of(broken)) == untimed(rows_of(whole))
    assert (broken / "model/model.safetensors").read_bytes() == (whole / "model/model.safetensors").read_bytes()


def prune_under_muon(family, out, stop_at=None):
    base, source = bundle_of(family, dropout=0.1), ft.data.from_batches([batch(seed) for seed in range(3)])
    optimizer = ft.optim.partition(ft.optim.block_matrices, ft.optim.muon(0.02), ft.optim.adamw(0.01))
    step = ft.make_step(ft.losses.next_token(base.model), optimizer, axes=base.axes)
    edit = ft.prune.gradual(base.axes, [ft.prune.plan(base.axes, base.params, "mlp", 0.5, steps=8)], score="magnitude")
    settings = {"steps": 5, "out": out, "bundle": base, "edit": edit, "stop_at": stop_at, "report": False}
    return ft.fit(step, step.init(base.params), source, **settings).state


def test_2_every_family_resumes_in_a_new_process_to_the_same_bits(tmp_path):
    for family in FAMILIES:
        prune_under_muon(family, tmp_path / family, stop_at=2)
    script = f"from run.test_resume import *\nfor f in FAMILIES: prune_under_muon(f, {str(tmp_path)!r} + '/' + f)"
    subprocess.run([sys.executable, "-c", script], cwd=REFERENCE.parent, check=True)
    for family in FAMILIES:
        saved = ft.load_checkpoint(tmp_path / family)
        assert_same_bits(saved.state, prune_under_muon(family, tmp_path / "whole" / family))
        assert saved.model.config == bundle_of(family).model.config


def fit(out, steps=12, edit=None, lr=0.01, **settings):
    base = bundle_of("llama")
    step = ft.make_step(ft.losses.next_token(base.model), ft.optim.adamw(lr), axes=base.axes)
    source = ft.data.from_batches([batch(seed) for seed in range(5)])
    settings = {"save_every": 4, "config": {"lr": lr}, "report": False} | settings
    return ft.fit(step, step.init(base.params), source, steps=steps, out=out, bundle=base, edit=edit, **settings)


@pytest.mark.parametrize("file", ["state.safetensors", "manifest.json", "files/tokenizer.json"])
def test_a_damaged_checkpoint_is_passed_over(file, tmp_path, caplog):
    expected = fit(tmp_path / "whole")
    fit(tmp_path / "run", stop_at=8)
    os.truncate(tmp_path / "run/checkpoints/step-000008" / file, 100)
    with (tmp_path / "run/metrics.jsonl").open("a") as log:
        log.write('{"step": 9, "lo')
    with pytest.raises(ft.InputError, match="damaged"):
        ft.load_checkpoint(tmp_path / "run/checkpoints/step-000008")
    assert_same_bits(fit(tmp_path / "run").state, expected.state)
    assert "step-000008 is damaged" in caplog.text
    assert untimed(rows_of(tmp_path / "run")) == untimed(rows_of(tmp_path / "whole"))


def test_a_run_whose_checkpoints_are_gone_is_not_overwritten(tmp_path):
    fit(tmp_path, steps=2)
    shutil.rmtree(tmp_path / "checkpoints")
    before = snapshot(tmp_path)
    with pytest.raises(ft.InputError, match="no whole checkpoint"):
        fit(tmp_path, steps=2)
    assert snapshot(tmp_path) == before


def test_ctrl_c_saves_the_step_and_then_interrupts(tmp_path):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job begins by ignoring it

    def interrupt(state):
        if state.step == 3:
            signal.raise_signal(signal.SIGINT)
        return state

    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path / "run", edit=interrupt)
    assert ft.load_checkpoint(tmp_path / "run").state.step == 3
    assert_same_bits(fit(tmp_path / "run").state, fit(tmp_path / "whole").state)


def test_keep_and_a_finished_run(tmp_path):
    first = fit(tmp_path, save_every=2, keep=3, log_every=5)
    assert sorted(folder.name[-2:] for folder in (tmp_path / "checkpoints").iterdir()) == ["08", "10", "12"]
    assert [(row["step"], row["tokens"]) for row in rows_of(tmp_path)] == [(5, 240), (10, 480), (12, 576)]
    again = fit(tmp_path)
    assert again.finished and len(rows_of(tmp_path)) == 3
    assert_same_bits(again.state, first.state)


def test_a_folder_in_use_or_of_another_run_is_refused(tmp_path):
    fit(tmp_path, stop_at=1)
    with pytest.raises(ft.InputError, match=r"lr is 0\.01 there and 0\.02 here"):
        fit(tmp_path, lr=0.02)
    with FileLock(tmp_path / ".lock"), pytest.raises(ft.InputError, match="Another process"):
        fit(tmp_path)


def test_a_checkpoint_loads_with_no_template_and_goes_on(tmp_path):
    base = bundle_of("llama")
    optimizer, probes = ft.optim.random_scale(ft.optim.adamw(0.01)), {"all": ft.probes.diagnostics()}
    step = ft.make_step(ft.losses.next_token(base.model), optimizer, axes=base.axes, probes=probes)
    state = ft.prune.cut(base.axes, step(step.init(base.params), batch())[0], [("residual", 2)])
    state = ft.prune.slice_dead(base.axes, state)
    ft.io.save_checkpoint(tmp_path / "saved", state, {"at": 3}, bundle=base)
    saved = ft.load_checkpoint(tmp_path / "saved")
    assert saved.model == base.model and saved.cursor == {"at": 3}
    assert_same_bits(step(saved.state, batch()), step(state, batch()))


def test_any_pytree_resumes(tmp_path):
    params = OrderedDict(b=deque([torch.ones(2)]), a={3: (torch.ones(1), None), 1: [torch.ones(())]})
    step = ft.make_step(lambda p, batch, key: (ft.tree.inner(p, p), 1), ft.optim.adamw(0.1))
    source = ft.data.from_batches([{}])
    for stop_at in (1, None):
        found = ft.fit(step, step.init(params), source, steps=3, out=tmp_path, stop_at=stop_at, report=False).state
    assert type(found.params["b"]) is deque
    assert_same_bits(found, list(ft.loop(step, step.init(params), source, 3))[-1].state)


def test_a_stored_run_of_format_1_opens_exports_and_resumes(cli, tmp_path, monkeypatch):
    """Never regenerate tests/reference/format-1: it stands for what users have on disk."""
    monkeypatch.chdir(shutil.copytree(REFERENCE / "format-1", tmp_path / "copy"))
    expected = json.loads((REFERENCE / "format-1/expected.json").read_text())
    cli("export", "run", "--out", "exported")
    for model in ("exported", "model"):
        found = json.loads(cli("eval", "--model", model, "--data", "text.txt").out)
        assert found["loss"] == pytest.approx(expected["loss_at_step_2"], abs=1e-5)
    assert "from step 2" in cli("prune-train", "--config", "run/config.json").err
    assert ft.load_metrics("run")["loss"].tolist() == pytest.approx(expected["losses"], abs=1e-5)


def test_the_other_stored_files_of_format_1_open(cli, tmp_path, monkeypatch):
    """A run in stages that two ranks saved in shards, its 2:4 int4 model, and a token shard."""
    monkeypatch.chdir(shutil.copytree(REFERENCE / "format-1", tmp_path / "copy"))
    expected = json.loads(Path("expected-of-two-ranks.json").read_text())
    cli("export two-ranks --out exported")
    for model in ("exported", "two-ranks/model"):
        assert ft.quant.format_of(ft.load(model).model).name == "INT4_AWQ_CFG" and len(ft.load(model).masks) == 14
        found = json.loads(cli("eval --model", model, "--data shards").out)
        assert found == pytest.approx(expected, rel=1e-5)
    assert "has finished already" in cli("compress --config two-ranks").err


def test_a_stored_model_and_checkpoint_of_format_2_open():
    """With a quantizer for each matrix. Never regenerate it."""
    expected = load_file(REFERENCE / "format-2/logits.safetensors")["logits"]
    for found in (ft.load(REFERENCE / "format-2/model"), ft.load_checkpoint(REFERENCE / "format-2/checkpoint").bundle):
        assert len(found.model.overlaid(found.params)) == 5
        assert_close(found.model.apply(found.params, torch.arange(8)[None]), expected, 1e-5)


@pytest.mark.parametrize("stops", [[], [2], [4, 6]])
def test_keep_best_returns_the_lowest_held_out_loss_whenever_the_run_stopped(stops, tmp_path):
    step = ft.make_step(lambda x, batch, key: (-x.sum(), 1), ft.optim.sgdm(1.0, beta=0.0))
    for stop_at in (*stops, None, None):
        result = ft.fit(
            step, step.init(torch.zeros(1)), ft.data.from_batches([{}]), steps=8, out=tmp_path, eval_every=1,
            keep_best=True, evaluate=lambda state: {"loss": float((state.params - 3).abs())}, stop_at=stop_at,
            report=False,
        )  # fmt: skip
    assert (float(result.state.params), result.summary["best_step"], result.summary["eval/loss"]) == (3, 3, 0)
    assert ft.load_checkpoint(tmp_path).state.params == 8


def test_a_run_whose_checkpoints_are_all_damaged_does_not_start_again(tmp_path):
    fit(tmp_path, stop_at=8)
    (tmp_path / "summary.json").unlink()  # as after a kill
    for manifest in tmp_path.glob("checkpoints/*/manifest.json"):
        os.truncate(manifest, 100)
    before = snapshot(tmp_path)
    with pytest.raises(ft.InputError, match=r"No checkpoint of .* is whole"):
        fit(tmp_path)
    assert snapshot(tmp_path) == before


def test_a_manifest_that_the_disk_cannot_read_is_not_taken_for_damage(tmp_path):
    fit(tmp_path, stop_at=8)
    manifest = tmp_path / "checkpoints/step-000008/manifest.json"
    manifest.unlink()
    manifest.symlink_to(manifest)
    with pytest.raises(ft.InputError, match="Cannot read"):
        fit(tmp_path)
    assert (manifest.parent / "state.safetensors").exists()


def test_a_checkpoint_does_not_replace_another_programs_folder(tmp_path):
    state = fit(tmp_path / "run", steps=1).state
    (tmp_path / "site").mkdir()
    (tmp_path / "site/manifest.json").write_text('{"name": "my site"}')
    with pytest.raises(ft.InputError, match="is not a checkpoint"):
        ft.io.save_checkpoint(tmp_path / "site", state)
    ft.io.save_checkpoint(tmp_path / "run/checkpoints/step-000001", state)


def test_a_run_holds_its_folder_before_it_reads_any_data(tmp_path):
    fit(tmp_path, stop_at=4)
    base = bundle_of("llama")
    step = ft.make_step(ft.losses.next_token(base.model), ft.optim.adamw(0.01), axes=base.axes)

    def source_that_starts_a_second_run(cursor):
        fit(tmp_path, stop_at=8)

    with pytest.raises(ft.InputError, match="Another process"):
        ft.fit(step, step.init(base.params), source_that_starts_a_second_run, steps=12, out=tmp_path)
    assert ft.load_checkpoint(tmp_path).state.step == 4


def test_a_stage_frees_the_optimizer_state_that_its_first_edit_replaces(tmp_path):
    base = bundle_of("llama")
    step = ft.make_step(ft.losses.next_token(base.model), ft.optim.adamw(0.01))
    state = step.init(ft.tree.map(torch.clone, base.params))
    stage = ft.run.Stage(1, last=True, begin=lambda state: step.init(state.params))
    ft.fit(step, state, ft.data.from_batches([batch()]), steps=1, out=tmp_path, stage=stage, donate=True, report=False)
    assert {repr(leaf) for leaf in ft.tree.leaves(state.opt)} == {"<donated tensor>"}


def test_a_stored_gguf_file_adapter_and_run_between_blocks_open(cli, tmp_path, monkeypatch):
    """A 2:4 model in q4_0, a LoRA adapter on its source, and `quantize --max-size` stopped after one block."""
    monkeypatch.chdir(shutil.copytree(REFERENCE / "format-2/files", tmp_path / "copy"))
    for name, expected in load_file("logits.safetensors").items():
        found = ft.load(name)
        assert_close(found.model.apply(found.params, torch.arange(8)[None]), expected, 1e-5)
    assert len(ft.load("sparse.gguf").masks) == 14
    text, types = Path("stopped/self.jsonl").read_bytes(), read_json("stopped/config.json")["options"]["types"]
    assert "made again" in cli("quantize --config stopped").err  # its blocks have no checksums
    assert Path("stopped/self.jsonl").read_bytes() == text
    tuned = ft.load("stopped")
    stored = {f"{name}={stack[0].number}" for name, stack in tuned.model.overlaid(tuned.params).items()}
    assert stored == set(types) and read_json("stopped/summary.json")["kl"] < 0.01
    assert Path("stopped/model.gguf").stat().st_size <= 36_000
