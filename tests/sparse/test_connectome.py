"""Connectomes: exact counts, the starts, their files, and the two commands."""

import math
import os
import pickle

import pytest
import torch
from safetensors.torch import load_file

import functrain as ft
from functrain_recipes import pretrain
from functrain_recipes.cli import main
from helpers import (
    FAMILIES,
    REFERENCE,
    assert_close,
    assert_same_bits,
    bundle_of,
    plan_of,
    plots_of,
    read_json,
    reference_batches,
    rows_of,
    tokens,
    untimed,
)  # fmt: skip

ORIGINAL = REFERENCE / "connectome.pt"
SMALL = "--length 16 --batch-size 4 --eval-windows 4"


def left_after(count, generations):
    for _ in range(generations):
        count -= count // 5
    return count


def test_the_originals_checkpoint_gives_the_reference_logits():
    base = ft.load(ORIGINAL)
    expected = load_file(REFERENCE / "logits.safetensors")["connectome.logits"]
    assert (base.model.apply(base.params, reference_batches()[0]["inputs"][:1]) - expected).abs().max() < 1e-6


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "_orig_mod.module."])
@pytest.mark.parametrize("layout", ["model_state_dict", "weights", "top", "top without cfg"])
def test_each_layout_of_the_originals_files(layout, prefix, tmp_path):
    saved = torch.load(ORIGINAL)
    weights = {prefix + k.removeprefix("module._orig_mod."): v for k, v in saved["model_state_dict"].items()}
    sizes = {} if "without" in layout else {"cfg": saved["cfg"]}
    torch.save((weights if "top" in layout else {layout: weights}) | sizes, tmp_path / "a.pt")
    found, expected = ft.load(tmp_path / "a.pt"), ft.load(ORIGINAL)
    assert_same_bits(found.model.apply(found.params, tokens()), expected.model.apply(expected.params, tokens()))


def test_6_a_pruned_connectome_gpt_exports_to_the_same_logits(tmp_path):
    base = bundle_of("connectome_gpt")
    step = ft.make_step(ft.losses.next_token(base.model), ft.optim.sgdm(0.1))
    units = [("mlp.0", 1), ("kv_heads.0", 1), ("kv_heads.1", 2), *(("residual", place) for place in range(5))]
    masked = ft.prune.cut(base.axes, step.init(base.params), units)
    ft.save(tmp_path, base.at(masked))
    again, expected = ft.load(tmp_path), base.model.apply(masked.params, tokens())
    assert_close(base.model.apply(ft.prune.slice_dead(base.axes, masked).params, tokens()), expected, 2e-5)
    assert_close(again.model.apply(again.params, tokens()), expected, 2e-5)
    assert again.model.config.width == 27 and "no class" in (tmp_path / "README.md").read_text()


def test_fresh_weights_have_the_published_spread_and_count():
    spread = {name: leaf.std().item() for name, leaf in ft.load("mini-connectome").params.items()}
    small = (".o.weight", ".down.weight")
    assert spread == pytest.approx({k: 0.02 / math.sqrt(8 if k.endswith(small) else 1) for k in spread}, rel=0.03)
    assert ft.tree.size(ft.load("base-connectome", weights="meta").params) == 12 * 12 * 768**2 + 2 * 50304 * 768


@pytest.mark.parametrize("scope", ["matrix", "global"])
@pytest.mark.parametrize("tied", [False, True])
def test_six_generations_leave_the_exact_count(scope, tied):
    params = {"a": torch.randn(37, 11), "b": 3 * torch.randn(8, 19), "gain": torch.ones(7)}
    params, masks = ft.tree.map(torch.sign, params) if tied else params, {}
    for _ in range(6):
        before, masks = masks, ft.sparse.prune_smallest(params, masks, 0.2, scope=scope)
        assert masks.keys() == {"a", "b"} and not any((masks[name] & ~before[name]).any() for name in before)
    counts = [int(masks[name].sum()) for name in "ab"]
    if scope == "matrix":
        assert counts == [left_after(407, 6), left_after(152, 6)]
        assert params["a"][masks["a"]].abs().min() >= params["a"][~masks["a"]].abs().max()
    else:
        sizes, live = (torch.cat([tree[name].flatten() for name in "ab"]) for tree in (params, masks))
        assert sum(counts) == left_after(559, 6) and sizes[live].abs().min() >= sizes[~live].abs().max()


def started(path, *flags):
    options = pretrain.COMMAND.parse(["--init-from", str(path), "--init-method", *flags])
    return pretrain.initial_wiring(options, ft.load(path, weights="fresh" if "dense" in flags else "stored"))


def test_the_five_starts():
    stored = ft.load(ORIGINAL).params
    same, placed, signed = (started(ORIGINAL, method) for method in ("init_pruned", "random", "shuffled_signs"))
    assert_same_bits(same.params, stored)
    for name, live in same.masks.items():
        assert torch.equal(live, stored[name] != 0) and torch.equal(signed.masks[name], live)
        assert placed.masks[name].sum() == live.sum() and 0.15 < placed.masks[name][live].float().mean() < 0.35
        assert (signed.params[name] > 0).sum() == (stored[name] > 0).sum()
        assert 0.35 < (signed.params[name] == stored[name])[live].float().mean() < 0.65
        for wiring in (placed, signed):
            assert torch.equal(wiring.params[name].abs(), 0.02 * wiring.masks[name])
    assert not torch.equal(*(started(ORIGINAL, "random", "--seed", seed).masks["head.weight"] for seed in "12"))

    dense = started(ORIGINAL, "dense")
    assert not dense.masks and all(leaf.all() and leaf.shape == stored[k].shape for k, leaf in dense.params.items())
    largest = ft.sparse.keep_largest(dense.params, 0.25)
    for name, leaf in dense.params.items():
        kept = leaf.abs() >= leaf.abs().flatten().topk(leaf.numel() // 4).values[-1]
        assert torch.equal(largest.params[name], 0.02 * leaf.sign() * kept)
    opened = started(ORIGINAL, "init_pruned", "--fully-train-embs")
    assert opened.masks.keys() == stored.keys() - {"embed.weight", "head.weight"}
    assert opened.params["head.weight"].all() and opened.params["head.weight"].std() == pytest.approx(0.02, rel=0.05)


def test_a_foreign_files_mask_wins_and_its_last_cut_is_zeroed(tmp_path):
    saved, name = torch.load(ORIGINAL), "module._orig_mod.lm_head.weight"
    head = saved["model_state_dict"][name]
    live, head[:9] = head != 0, torch.where(head[:9] == 0, 0.003, head[:9])
    torch.save(saved, tmp_path / "leftovers.pt")
    assert_same_bits(started(tmp_path / "leftovers.pt", "init_pruned"), started(ORIGINAL, "init_pruned"))
    live[20:], live[0] = False, True
    torch.save(saved | {"mask": {"lm_head.weight": live.float()}}, tmp_path / "masked.pt")
    found = started(tmp_path / "masked.pt", "init_pruned")
    assert torch.equal(found.masks["head.weight"], live) and torch.equal(
        found.params["head.weight"], 0.02 * head.sign() * live
    )


class RunsCode:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda w, path: {k: v for k, v in w.items() if "h.1.mlp.c_fc" not in k},
            "lack transformer.h.1.mlp.c_fc.weight",
        ),
        (lambda w, path: w | {"extra.weight": torch.ones(1)}, "hold extra.weight"),
        (lambda w, path: ft.tree.map(torch.randn_like, w), "is not a connectome"),
        (lambda w, path: w | {"x": RunsCode(path / "ran")}, "more than tensors"),
    ],
)
def test_a_bad_checkpoint_is_named(change, cause, refused, corpus, tmp_path):
    saved = torch.load(ORIGINAL)
    torch.save(saved | {"model_state_dict": change(saved["model_state_dict"], tmp_path)}, tmp_path / "bad.pt")
    message = refused("pretrain --init-from", tmp_path / "bad.pt", "--data", corpus, "--out", tmp_path / "run")
    assert "bad.pt" in message and cause in message and [file.name for file in tmp_path.iterdir()] == ["bad.pt"]


def test_a_bare_pickle_runs_no_code_either(tmp_path):
    (tmp_path / "a.pt").write_bytes(pickle.dumps(RunsCode(tmp_path / "ran"), protocol=2))
    with pytest.raises(ft.InputError, match=r"a\.pt"):
        ft.load(tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("optimizer", ["adamw", "adam", "sgd", "muon"])
def test_zeros_stay_exact_under_each_optimizer(optimizer, cli, corpus, tmp_path):
    flags = f"pretrain {SMALL} --steps 5 --weight-decay 0.1 --optimizer {optimizer} --save-every 1 --keep -1"
    cli(flags, "--init-from", ORIGINAL, "--data", corpus, "--out", tmp_path)
    stored, states = ft.load(ORIGINAL).params, map(ft.load_checkpoint, (tmp_path / "checkpoints").iterdir())
    for params in (*(saved.state.params for saved in states), ft.load(tmp_path).params):
        assert all(torch.equal(params[k] != 0, leaf != 0) and not params[k].equal(leaf) for k, leaf in stored.items())


def test_pretrain_under_the_originals_spellings(cli, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("tokenize --out shards --shard-tokens 2000 --data", corpus)
    (tmp_path / "other.txt").write_text("THE QUICK BROWN FOX JUMPS OVER THE LAZY DOG".replace(" ", "") * 9)
    cli("tokenize --out val --data other.txt")
    found = cli(
        "pretrain --model tiny-connectome --run_name a --train_data_dir 'shards/*.bin' --val_data_dir val --lr 0.01",
        "--num_iters 10 --warmup_iters 2 --warmdown_iters 4 --min-lr 0.002 --decay-type hold --max_seq_length 16",
        "--batch_size 4 --per_device_batch_size 2 --grad_clip 0 --random_seed 3 --save_frequency 5 --eval_frequency 2",
        "--log_frequency 1 --eval-batches 2 --accelerator_type A100 --backend nccl --num_workers 4 --debug --watts 50",
    )
    assert "transformers has no such class" in found.out and "--num-workers has no effect" in found.err
    rows, summary = rows_of("out/a"), read_json("out/a/summary.json")
    assert [row["lr"] for row in rows] == pytest.approx([0.005, *[0.01] * 6, 0.008, 0.006, 0.004])
    flops = 6 * (2 * 12 * 32**2 + 256 * 32) + 12 * 2 * 32 * 16
    assert rows[3]["tokens_per_second"] == pytest.approx(64 / rows[3]["step_seconds"])
    assert rows[3]["mfu"] == pytest.approx(flops * rows[3]["tokens_per_second"] / 312e12)
    assert rows[0].get("energy_joules", 0) + rows[0].get("estimated_energy_joules", 0) > 0

    evaluated = [row for row in rows if "validation/loss" in row]
    best = min(evaluated, key=lambda row: row["validation/loss"])
    assert summary["best"]["step"] == best["step"] < 10 and evaluated[-1]["train/loss"] < evaluated[0]["train/loss"]
    kept, windows = ft.load("out/a/best"), ft.data.windows("val", None, length=16, limit=8)
    assert ft.evaluate.perplexity(kept.model, kept.params, windows)["loss"] == pytest.approx(best["validation/loss"])


def test_energy_comes_from_rapl_across_a_wrap_or_is_absent(tmp_path, monkeypatch):
    monkeypatch.setattr("functrain.run._meter._RAPL", tmp_path)
    base = ft.load("tiny-llama")
    assert ft.run.Meter(base.model, base.params, 8).energy_name is None
    assert ft.run.Meter(base.model, base.params, 8, watts=9).energy_name == "estimated_energy_joules"
    for zone, name in (("intel-rapl:0", "package-0"), ("intel-rapl:0:0", "core")):
        (tmp_path / zone).mkdir()
        for file, text in (("name", name), ("max_energy_range_uj", 10**7), ("energy_uj", 9 * 10**6)):
            (tmp_path / zone / file).write_text(f"{text}\n")
    meter = ft.run.Meter(base.model, base.params, 8, watts=9)
    meter.start()
    for file in tmp_path.glob("*/energy_uj"):
        file.write_text("2000000\n")
    assert (meter.energy_name, meter.energy()) == ("energy_joules", 3.0)
    names = ("NVIDIA H100 PCIe", "NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-40GB", "NVIDIA RTX A4000")
    assert [ft.run.known_peak(name) for name in names] == [756e12, 989e12, 312e12, None]


@pytest.fixture(scope="module")
def evolved(tmp_path_factory, corpus):
    out = tmp_path_factory.mktemp("runs") / "evolved"
    words = f"connectome --model tiny-connectome {SMALL} --steps 3 --num-generations 3 --data {corpus}"
    main([*words.split(), "--out", str(out)])
    return words, out


def test_the_generations(evolved, cli):
    words, out = evolved
    rows, final, packed = rows_of(out), ft.load(out), ft.load(out / "connectome.safetensors")
    assert [(row["step"], row["stage"], row["batches"]) for row in rows] == [
        (i + 1, i // 3 + 1, i + 1) for i in range(9)
    ]
    assert [row["lr"] for row in rows[:3]] == [row["lr"] for row in rows[6:]]
    for generation in (1, 2, 3):
        params = ft.load(out / f"stages/{generation}").params
        assert all(leaf.count_nonzero() == left_after(leaf.numel(), generation) for leaf in params.values())
    trained = ft.load_checkpoint(out).state
    assert ft.tree.find(trained.opt, "updates") == 3
    assert_same_bits(final.params, {k: 0.02 * trained.params[k].sign() * live + 0.0 for k, live in final.masks.items()})
    assert_same_bits((packed.params, packed.masks), (final.params, final.masks))
    assert plots_of(out / "report.html").keys() >= {"Loss in each stage", "Density of each matrix"}
    assert plan_of(cli(words, "--num-generations 6 --dry-run").out)[0][-1]["left"] == "26.2%"


def test_2_the_loop_resumes_in_mid_generation_and_past_a_damaged_checkpoint(evolved, cli, tmp_path):
    words, whole = evolved
    for stop in (3, 4):
        assert f"saved at step {stop}" in cli(words, "--stop-at", stop, "--out", tmp_path).out
    os.truncate(tmp_path / "checkpoints/stage-2-step-000001/state.safetensors", 99)
    cli(words, "--stop-at 8 --out", tmp_path)
    assert "from step 8" in cli(words, "--out", tmp_path).err
    assert_same_bits(*(ft.load(run / "connectome.safetensors").params for run in (tmp_path, whole)))
    assert_same_bits(*(ft.load_checkpoint(run).state for run in (tmp_path, whole)))
    assert untimed(rows_of(tmp_path)) == untimed(rows_of(whole))


def test_a_lottery_ticket_rewinds_to_the_first_generations_step(cli, corpus, tmp_path):
    flags = f"connectome --model tiny-llama {SMALL} --steps 3 --num-generations 2 --pruning-strategy global"
    cli(flags, "--rewind-point 1 --save-every 1 --keep -1 --data", corpus, "--out", tmp_path)
    early, ticket = ft.load_checkpoint(tmp_path / "checkpoints/stage-1-step-000001").state.params, ft.load(tmp_path)
    assert_same_bits(ticket.params, ft.masks.apply(None, ticket.masks, early))
    assert sum(int(live.sum()) for live in ticket.masks.values()) == left_after(ft.tree.size(ticket.masks), 2)
    assert_same_bits(started(tmp_path / "connectome.safetensors", "init_pruned").params, ticket.params)


def test_a_connectome_takes_under_two_bits_a_weight(tmp_path):
    base = ft.load("mini-connectome")
    params, masks = ft.sparse.keep_largest(base.params, 0.8)
    ft.io.save_connectome(tmp_path / "a.safetensors", ft.Bundle(base.model, params, base.config, masks=masks))
    assert 8 * (tmp_path / "a.safetensors").stat().st_size <= 2 * ft.tree.size(params)
    os.truncate(tmp_path / "a.safetensors", 50_000)
    with pytest.raises(ft.InputError, match=r"a\.safetensors is cut short"):
        ft.load(tmp_path / "a.safetensors")


def test_a_stored_connectome_of_format_1_opens():
    assert_same_bits(ft.load(REFERENCE / "format-1/connectome.safetensors").params, ft.load(ORIGINAL).params)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_goes_through_both_commands(family, cli, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("functrain.run._fit.write_report", lambda out: None)
    ft.save(tmp_path / "model", bundle_of(family))
    flags = (f"{SMALL} --steps 1 --data", corpus, "--out")
    cli("connectome --num-generations 1 --model", tmp_path / "model", *flags, tmp_path / "outer")
    cli("pretrain --init-from", tmp_path / "outer/connectome.safetensors", *flags, tmp_path / "inner")
    assert_same_bits(ft.load(tmp_path / "inner").masks, ft.load(tmp_path / "outer").masks)


def test_the_teacher_self_is_the_model_before_its_rewiring(cli, corpus, tmp_path):
    ft.save(tmp_path / "trained", bundle_of("connectome_gpt"))
    flags = f"pretrain {SMALL} --steps 1 --init-method largest --teacher self --init-from"
    cli(flags, tmp_path / "trained", "--data", corpus, "--out", tmp_path / "run")
    assert rows_of(tmp_path / "run")[0]["kl"] > 0.1


def test_a_diverged_generation_stops_the_loop(refused, corpus, tmp_path):
    flags = f"connectome --model tiny-connectome {SMALL} --steps 2 --lr 1e12 --data"
    assert "diverged" in refused(flags, corpus, "--out", tmp_path)
    assert "no finished model" in refused("pretrain --init-from", tmp_path)


def test_an_unfinished_run_names_its_newest_stage(cli, refused, corpus, tmp_path):
    cli(f"connectome --model tiny-connectome {SMALL} --steps 2 --stop-at 3 --data", corpus, "--out", tmp_path)
    assert "newest stage" in refused("pretrain --init-from", tmp_path)
