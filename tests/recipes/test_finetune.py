"""The `compress` and `finetune` commands, and `eval` on records."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import functrain as ft
from functrain_recipes import finetune
from helpers import (
    CONFIGS,
    REFERENCE,
    assert_close,
    assert_same_bits,
    bundle_of,
    plan_of,
    plots_of,
    read_json,
    reference_batches,
    rows_of,
    snapshot,
    stock,
    untimed,
)

LONG = {"max_position_embeddings": 256, "n_positions": 256}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("instructions")
    for name, numbers in (("train", range(13)), ("eval", range(20, 24))):
        records = [
            {"instruction": f"Count to {n}", "input": "x" * (n % 2), "output": "1 2 3 " * (n % 3 + 1)} for n in numbers
        ]
        (folder / f"{name}.json").write_text(json.dumps(records))
    ft.save(folder / "llama", bundle_of(CONFIGS["llama"] | {"max_position_embeddings": 256, "intermediate_size": 64}))
    ft.save(folder / "gpt2", bundle_of(CONFIGS["gpt2"] | {"n_positions": 256}))
    return folder


def tuning(files, model="llama"):
    return f"finetune --model {files / model} --data {files}/train.json --eval-data {files}/eval.json --batch-size 2"


def stock_loss(folder, file):
    theirs, total, count = stock(folder, dtype=torch.float32), 0, 0
    for row in ft.data.tokenize_records(ft.data.read_records(str(file)), ft.io.load_tokenizer(folder), length=256).rows:
        ids, labels = torch.tensor(row).long().T[:, None]
        total += theirs(ids, labels=labels).loss.item() * (labels >= 0).sum().item()
        count += (labels >= 0).sum().item()
    return total / count, theirs


def test_tuning_that_does_harm_returns_the_model_that_it_started_from(files, cli, tmp_path):
    printed = cli(tuning(files), "--steps 5 --lr 300 --out", tmp_path)
    assert "Try a lower --lr" in printed.out + printed.err
    cli("export", tmp_path, "--out", tmp_path / "exported")
    for folder in (tmp_path, tmp_path / "exported"):
        assert_same_bits(ft.load(folder).params, ft.load(files / "llama").params)


def test_running_out_of_memory_in_the_first_step_leaves_no_folder(files, refused, tmp_path, monkeypatch):
    def full(*arguments, **others):
        raise MemoryError

    monkeypatch.setattr(ft.train.Step, "__call__", full)
    assert "Out of memory" in refused(tuning(files), "--out", tmp_path / "run") and not (tmp_path / "run").exists()


def block_matrices(theirs):
    """(out, in), after a forward pass has decompressed them."""
    found = {name: x for name, x in theirs.named_parameters() if name.endswith(".weight") and x.ndim == 2}
    return [x.T if ".h." in name else x for name, x in found.items() if ".h." in name or ".layers." in name]


def is_two_of_four(weight):
    return (weight != 0).unflatten(1, (-1, 4)).sum(2).max() == 2


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_compress_then_tune_leaves_a_sparse_int4_file_with_our_loss(family, files, corpus, cli, tmp_path):
    small, tuned = tmp_path / "small", tmp_path / "tuned"
    words = f"compress --model {files / family} --data {corpus} --length 32 --out {small}"
    in_int4 = family == "llama"  # no folder can hold GPT-2's matrices quantized
    words += " --pattern 2:4 --quant-cfg INT4_AWQ_CFG" if in_int4 else " --pattern 2:4"
    cli(words)
    summary = read_json(small / "summary.json")
    assert summary["bytes"] == (small / "model/model.safetensors").stat().st_size
    assert summary["parameters"] == summary["before"]["parameters"] > 1.3 * summary["nonzeros"]
    assert (summary["bytes"] < 0.6 * summary["before"]["bytes"]) == in_int4
    assert list(plots_of(small / "report.html")) == ["Relative squared output error of each matrix"]
    written = snapshot(small / "model")
    cli(words)
    assert snapshot(small / "model") == written

    cli(tuning(files), "--model", small, "--steps 20 --lr 0.003 --weight-decay 0.1 --out", tuned)
    summary, (loss, theirs) = read_json(tuned / "summary.json"), stock_loss(tuned / "model", files / "eval.json")
    assert summary["eval/loss"] == pytest.approx(loss, rel=1e-5) and loss < 0.9 * summary["before"]["eval/loss"]
    assert len(block_matrices(theirs)) >= 8 and all(map(is_two_of_four, block_matrices(theirs)))
    assert not in_int4 or all(len(row[:32].unique()) <= 16 for matrix in block_matrices(theirs) for row in matrix)
    before, after = ft.load(small), ft.load(tuned)
    for name, leaf in after.params.items():
        assert torch.equal(leaf, before.params[name]) == (
            name.endswith("_step") or name.startswith(("embed", "positions"))
        )
    assert "embed.weight" not in ft.tree.find(ft.load_checkpoint(tuned).state.opt, "mu")
    assert "embed.weight" not in after.frozen


def test_compressing_first_resumes_to_the_same_bits_in_a_new_process(files, cli, tmp_path):
    words = f"{tuning(files)} --steps 4 --pattern 2:4 --quant-cfg W4A8_AWQ_BETA_CFG --rounding gptq --teacher self"
    cli(words, "--out", tmp_path / "whole")
    cli(words, "--stop-at 2 --out", tmp_path / "parts")
    subprocess.run([sys.executable, "-m", "functrain_recipes", *words.split(), "--out", tmp_path / "parts"], check=True)
    whole, parts = (ft.load_checkpoint(tmp_path / name) for name in ("whole", "parts"))
    assert_same_bits(parts.state, whole.state)
    assert untimed(rows_of(tmp_path / "parts")) == untimed(rows_of(tmp_path / "whole"))
    cli("export", tmp_path / "parts", "--out", tmp_path / "exported")
    assert_same_bits(ft.load(tmp_path / "exported").params, ft.load(tmp_path / "whole").params)
    assert ft.load(tmp_path / "whole/stages/1").masks and ft.quant.format_of(parts.model).name == "W4A8_AWQ_BETA_CFG"


def test_another_tools_sparse_folder_is_said_and_held(files, cli, refused, tmp_path):
    theirs = stock(files / "llama")
    for matrix in block_matrices(theirs):
        groups = matrix.data.view(len(matrix), -1, 4)
        groups.scatter_(2, groups.abs().argsort()[..., :2], 0)
    theirs.save_pretrained(tmp_path / "theirs")
    assert "2:4 pattern" in cli(tuning(files), "--model", tmp_path / "theirs", "--steps 3 --out", tmp_path / "run").err
    for old, new in zip(block_matrices(theirs), block_matrices(stock(tmp_path / "run/model")), strict=True):
        assert torch.equal(old == 0, new == 0) and not torch.equal(old, new)
    for words in ("shrink --sparsity 0.5", "prune-train"):
        assert "2:4 pattern, so slicing" in refused(words, "--model", tmp_path / "run", "--out", tmp_path / "no")


def test_a_plain_run_adds_no_zeros_and_counts_epochs_and_records(files, cli, tmp_path):
    cli(
        f"finetune --model {files}/llama --data {files}/train.json --batch-size 5 --epochs 2 --length 218 --out",
        tmp_path,
    )
    summary = read_json(tmp_path / "summary.json")
    assert summary["nonzeros"] == summary["parameters"] and not ft.load(tmp_path).masks
    assert [summary[name] for name in ("steps", "records", "truncated_records", "dropped_records")] == [5, 13, 6, 0]


def test_model_optimizers_state_is_read_and_written(files, cli, refused, tmp_path):
    state, ids = REFERENCE / "modelopt-sparse.pth", reference_batches()[0]["inputs"][:1]
    base = ft.io.load_modelopt(state, REFERENCE / "tiny-llama")
    expected = load_file(REFERENCE / "logits.safetensors")["modelopt-sparse.logits"]
    torch.testing.assert_close(base.model.apply(base.params, ids).view_as(expected), expected, rtol=0, atol=1e-5)

    shutil.copytree(REFERENCE / "tiny-llama", tmp_path / "base")
    (tmp_path / "base/config.json").write_text(json.dumps(read_json(tmp_path / "base/config.json") | LONG))
    padded = torch.load(state, weights_only=True)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        padded["model_state_dict"][name] = torch.cat([padded["model_state_dict"][name], torch.ones(1, 32)])
    torch.save(padded, tmp_path / "padded.pth")
    restore = f"--modelopt_restore_path {tmp_path}/padded.pth --steps 2"
    cli(tuning(files), "--model", tmp_path / "base", restore, "--out", tmp_path / "run")
    written = torch.load(tmp_path / "run/finetuned_modelopt_state.pth", weights_only=True)
    assert written["modelopt_state"] == padded["modelopt_state"]
    new, old, exported = (
        written["model_state_dict"],
        padded["model_state_dict"],
        stock(tmp_path / "run/model").state_dict(),
    )
    assert new.keys() == old.keys() and len(new["lm_head.weight"]) == 257
    assert all(torch.equal(x, (old if name.endswith("_mask") else exported)[name]) for name, x in new.items())
    assert "does not fit the model" in refused(tuning(files), restore, "--out", tmp_path / "no")
    assert "Model Optimizer" in refused(tuning(files), "--modelopt-restore-path", REFERENCE / "connectome.pt")


@pytest.mark.parametrize("family", ["llama", "llama3-untied"])
def test_added_tokens_start_at_the_mean_and_train(family, files, cli, tmp_path):
    from transformers import AutoTokenizer

    base = bundle_of(CONFIGS[family] | {"max_position_embeddings": 256})
    grown = base.with_tokens(["Count", "<b>"])
    for name in {"embed.weight", "head.weight"} & base.params.keys():
        assert_close(grown.params[name], torch.cat([base.params[name], base.params[name].mean(0).expand(2, -1)]))
    ft.save(tmp_path / "base", base)
    cli(tuning(files), "--model", tmp_path / "base", "--add-tokens Count <b> --steps 2 --out", tmp_path / "run")
    assert AutoTokenizer.from_pretrained(tmp_path / "run/model")("a<b>Count")["input_ids"] == [97, 257, 256]
    assert ft.load(tmp_path / "run").tokenizer.encode("a<b>") == [97, 257]
    embedding = stock(tmp_path / "run/model").get_input_embeddings().weight
    assert len(embedding) == 258 and not torch.equal(embedding[256], grown.params["embed.weight"][256])


def test_eval_gives_the_loss_of_the_answers_and_their_rouge(files, cli, tmp_path):
    from rouge_score.rouge_scorer import RougeScorer

    cli(tuning(files), "--steps 40 --lr 0.02 --train-embeddings --out", tmp_path / "run")
    words = f"eval --model {tmp_path}/run --data {files}/eval.json --max-new-tokens 9"
    found = json.loads(cli(words, "--beam_size 2 --answers", tmp_path / "answers.jsonl").out)
    loss, theirs = stock_loss(tmp_path / "run/model", files / "eval.json")
    assert found["loss"] == pytest.approx(loss, rel=1e-4) and found["records"] == 4
    scores = []
    for row in map(json.loads, (tmp_path / "answers.jsonl").read_text().splitlines()):
        ids = torch.tensor([list(row["prompt"].encode())])
        answer = theirs.generate(ids, num_beams=2, max_new_tokens=9)[0, ids.shape[1] :]
        assert row["answer"] == bytes(answer.tolist()).decode().rstrip("\0")
        scores.append(RougeScorer(["rouge2"]).score(row["reference"], row["answer"])["rouge2"].fmeasure)
    assert 0 < found["rouge2"] == pytest.approx(25 * sum(scores))
    assert "rouge1" not in json.loads(cli(words, "--no-rouge").out)


def test_the_originals_command_line_works(files, cli):
    words = (
        f"--model_name_or_path {files}/llama --train_datapath {files}/train.json --val_datapath {files}/eval.json "
        "--output_dir o --model_max_length 240 --learning_rate 2e-5 --max_steps -1 --num_train_epochs 3 --do_train "
        "--weight_decay 0.1 --per_device_train_batch_size 2 --gradient_accumulation_steps 2 --warmup_ratio 0.25 "
        "--lr_scheduler_type constant_with_warmup --bf16 True --gradient_checkpointing True --logging_steps 1 "
        "--eval_steps 7 --save_total_limit 10 --per_device_eval_batch_size 1 --save_strategy epoch --tf32 False "
        "--eval_strategy steps --report_to none tensorboard --fsdp 'full_shard auto_wrap' --fsdp_config c.json "
        "--use_flash_attn True --dataloader_drop_last True --optim adamw_torch --trust_remote_code False "
        "--resume_from_checkpoint o/checkpoints/step-000004 --sparsity_fmt sparsegpt --quant_cfg INT4_AWQ_CFG"
    )
    found = cli("finetune --dry-run", words)
    (plan,), options = plan_of(found.out)
    expected = {
        "length": 240, "lr": 2e-5, "steps": 10, "batch_size": 4, "micro_batch_size": 2, "warmup": 3, "remat": True,
        "schedule": "constant", "dtype": "bfloat16", "eval_every": 7, "save_every": 4, "keep": 10, "tensorboard": True,
        "sparse_fmt": "sparsegpt", "pattern": "2:4", "group_size": 32, "out": "o", "eval_batch_size": 1,
    }  # fmt: skip
    assert {name: options[name] for name in expected} == expected and plan["sparsity"] == "2:4 by sparsegpt"
    assert all(f"{flag} has no effect" in found.err for flag in ("--do-train", "--optim", "--fsdp-config"))
    assert finetune.COMMAND.parse(["--preset", "published"]).lr == 2e-5


@pytest.mark.parametrize(
    "words, cause",
    [
        ("--pattern 5:4", "5:4 is impossible"),
        ("--pattern 1.5", "neither N:M"),
        ("--quant-cfg INT3", "There are: INT8_DEFAULT_CFG"),
        ("--sparse-fmt best", "sparsegpt"),
        ("--rounding gptq", "nothing to round to"),
        ("--length 20", "no targets left"),
    ],
)
@pytest.mark.parametrize("command", ["compress", "finetune"])
def test_mistakes_get_one_message_and_write_nothing(command, words, cause, files, refused, tmp_path):
    assert cause in refused(tuning(files).replace("finetune", command, 1), words, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_sparse_model_keeps_its_pattern_when_quantized_and_any_command_trains_it(files, corpus, cli, tmp_path):
    text = f"--data {corpus} --length 32"
    cli("compress --pattern 4:8", text, "--model", files / "llama", "--out", tmp_path / "sparse")
    words = f"compress --quant-cfg INT4_AWQ_CFG {text} --model {tmp_path}/sparse --out {tmp_path}/small"
    assert plan_of(cli(words, "--dry-run").out)[1]["sparse_fmt"] == "dense"
    cli(words)
    cli("pretrain --steps 5 --lr 0.001", text, "--model", tmp_path / "small", "--out", tmp_path / "trained")
    sparse, small, trained = (ft.load(tmp_path / name) for name in ("sparse", "small", "trained"))
    assert_same_bits([small.masks, trained.masks], [sparse.masks] * 2)
    assert not torch.equal(trained.params["blocks.0.up.weight"], small.params["blocks.0.up.weight"])


def test_the_summary_tells_what_a_16_bit_export_gives_back(files, cli, tmp_path):
    ft.save(tmp_path / "base", ft.load(files / "llama"), dtype="bfloat16")
    words = f"{tuning(files)} --model {tmp_path}/base --steps 8 --lr 2e-5 --out {tmp_path}/run"
    assert "so the result is in float32" in cli(words).err
    summary = read_json(tmp_path / "run/summary.json")
    assert summary["eval/loss"] == pytest.approx(stock_loss(tmp_path / "run/model", files / "eval.json")[0])
    cli(words, "--export-dtype bfloat16")
    summary = read_json(tmp_path / "run/summary.json")
    assert summary["loss_as_stored"] == pytest.approx(stock_loss(tmp_path / "run/model", files / "eval.json")[0])


def test_an_export_stops_at_the_eos_of_the_tokenizer_that_it_was_trained_with(tmp_path):
    ft.save(tmp_path, bundle_of(CONFIGS["llama"] | {"eos_token_id": 7}))
    assert stock(tmp_path).generation_config.eos_token_id == [0, 7]


def test_eval_names_a_broken_first_record(files, refused, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"instruction": "a", "output": \n')
    assert "a.jsonl, line 1" in refused("eval --model", files / "llama", "--data", tmp_path / "a.jsonl")


def test_a_dry_run_counts_the_records_that_will_train(files, cli):
    (plan,), _ = plan_of(cli(f"finetune --model {files}/llama --data {files}/train.json --dry-run").out)
    examples = ft.data.tokenize_records(
        ft.data.read_records(str(files / "train.json")), ft.io.load_tokenizer("bytes"), length=256
    )
    assert int(plan["records"]) == ft.data.prepare_records(examples, batch_size=8).rows
