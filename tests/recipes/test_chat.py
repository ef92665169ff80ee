"""Conversations in the commands: tuning, LoRA, mixtures, and talking to the result."""

import io
import json
import sys

import pytest
import torch

import functrain as ft
from chat_templates import chat_model
from helpers import CONFIGS, assert_close, assert_same_bits, bundle_of, plan_of, read_json, stock, tokens

U, A = {"role": "user", "content": "Ping?"}, {"role": "assistant", "content": "Pong é."}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    rows = {
        "chat": [{"messages": [U, A] * (1 + n % 2)} for n in range(24)],
        "alpaca": [{"instruction": f"Ping?{n or ''}", "output": A["content"]} for n in range(24)],
    }
    for name, own in rows.items():
        (folder / f"{name}.json").write_text(json.dumps(own))
    ft.save(folder / "base", bundle_of(CONFIGS["llama"] | {"max_position_embeddings": 256}))
    ft.save(folder / "chatty", chat_model("chatml", folder))
    template = folder / "chatty/chat_template.jinja"
    template.write_text(template.read_text().partition("{# functrain")[0])  # as anyone's chat model has it
    return folder


def test_a_base_model_learns_a_template_answers_and_stops(files, cli, tmp_path, monkeypatch):
    from transformers import AutoTokenizer

    tuning = f"finetune --model {files}/base --data {files}/chat.json --chat-template chatml --steps 150 --lr 0.01"
    assert "rows of its control tokens are trained" in cli(tuning, "--out", tmp_path).err
    before, after = ft.load(files / "base").params["embed.weight"], ft.load(tmp_path).params["embed.weight"]
    assert torch.equal(after[:256], before) and not torch.equal(after[256], after[257])
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    asked = tokenizer.apply_chat_template([U], add_generation_prompt=True, return_tensors="pt")
    answer = stock(tmp_path / "model").generate(**asked, max_new_tokens=40)[0, asked["input_ids"].shape[1] :]
    assert answer.tolist() == [*A["content"].encode(), tokenizer.convert_tokens_to_ids("<|im_end|>")]

    found = json.loads(cli(f"eval --model {tmp_path} --data {files}/chat.json --max-new-tokens 20").out)
    untuned = json.loads(cli(f"eval --model {files}/chatty --data {files}/chat.json --max-new-tokens 3").out)
    assert [found["exact_match"], found["ended"], untuned["exact_match"], untuned["ended"]] == [1, 1, 0, 0]
    assert cli("generate --chat --prompt Ping? --model", tmp_path).out == "Pong é.\n"
    asked, usual = [], ft.io.chat_prompt
    monkeypatch.setattr(ft.io, "chat_prompt", lambda base, turns: asked.append(turns) or usual(base, turns))
    monkeypatch.setattr(sys, "stdin", io.StringIO("Ping?\n\nPing?\n"))
    assert cli("generate --chat --model", tmp_path).out == "Pong é.\n" * 2 and asked[-1] == [U, A, U]


def test_tokens_are_told_as_they_are_chosen():
    base, told = bundle_of("llama"), []
    found = ft.evaluate.generate(base.model, base.params, [[1], [2, 3]], 2, on_token=lambda *pair: told.append(pair))
    assert told == [(1, found[1][0]), (0, found[0][0]), (1, found[1][1]), (0, found[0][1])]


@pytest.mark.parametrize(
    "words, in_template",
    [
        ("base", False),
        ("chatty", True),
        ("chatty --chat-template own", True),
        ("chatty --chat-template alpaca", False),
    ],
)
def test_the_export_remembers_the_prompt_that_it_was_tuned_with(words, in_template, files, cli, tmp_path):
    cli(f"finetune --model {files}/{words} --data {files}/alpaca.json --steps 1 --no-keep-best --out {tmp_path}/run")
    cli(f"export {tmp_path}/run --out {tmp_path}/a.gguf")
    alpaca = "Below is an instruction that describes a task. Write a response that appropriately completes the request."
    expected = f"{alpaca}\n\n### Instruction:\nPing?\n\n### Response:"
    expected = "<|im_start|>user\nPing?<|im_end|>\n<|im_start|>assistant\n" if in_template else expected
    for name in ("run", "a.gguf"):
        model = ft.load(tmp_path / name)
        (question,) = ft.data.questions(ft.data.read_records(f"{files}/alpaca.json")[:1], model.tokenizer, room=256)
        assert model.tokenizer.stock.decode(question.prompt) == expected
        assert ft.io.chat_prompt(model, [U]) == question.prompt


def test_a_dry_run_shows_a_record_with_its_targets(files, cli):
    found = cli(
        f"finetune --model {files}/base --data {files}/chat.json --chat-template chatml --lora-rank 2 --dry-run"
    )
    assert "<|im_start|>user\nPing?<|im_end|>\n<|im_start|>assistant\n⟦Pong é.<|im_end|>⟧\n" in found.err
    assert plan_of(found.out)[1]["lora_rank"] == 2


def test_a_dry_run_shows_a_record_as_it_was_typed(files, cli, tmp_path):
    rows = [{"prompt": f"What is `length`? {n}", "completion": "\x1b[2J"} for n in range(4)]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    shown = cli(f"finetune --model {files}/chatty --data {tmp_path}/a.json --dry-run").err
    assert "What is `length`? 0" in shown and "\x1b" not in shown


def test_a_dry_run_plans_a_mixtures_steps_and_its_chat_keeps_the_template(files, corpus, cli, tmp_path):
    words = (
        f"finetune --model {files}/chatty --data {files}/alpaca.json:2 {files}/chat.json --mix {corpus} --epochs 0.5"
    )
    options = plan_of(cli(words, "--dry-run").out)[1]
    cli(words, "--out", tmp_path)
    assert len(options["mix"]) == 2 and options["steps"] == read_json(tmp_path / "summary.json")["steps"] == 3
    assert ft.load(tmp_path).tokenizer.stock.chat_template == ft.load(files / "chatty").tokenizer.stock.chat_template


def test_lora_with_a_mixture_resumes_exactly_and_peft_gives_the_merged_logits(files, corpus, cli, tmp_path):
    from peft import PeftModel

    words = f"finetune --model {files}/chatty --data {files}/chat.json:3 {corpus} self:0.5 --lora-rank 2 --length 64"
    cli(words, "--steps 6 --no-keep-best --lora-matrices q v_proj --out", tmp_path / "whole")
    for more in ("--stop-at 3", ""):
        cli(words, "--steps 6 --no-keep-best --lora-matrices q v_proj", more, "--out", tmp_path / "parts")
    assert_same_bits(*(ft.load_checkpoint(tmp_path / name).state for name in ("whole", "parts")))
    ids, merged = tokens(vocab=258), stock(tmp_path / "whole/model")
    theirs = PeftModel.from_pretrained(stock(files / "chatty"), tmp_path / "whole/adapter")
    assert_close(theirs(ids).logits, merged(ids).logits, 1e-4)
    assert not torch.allclose(stock(files / "chatty")(ids).logits, merged(ids).logits, atol=1e-3)
    assert read_json(tmp_path / "whole/adapter/adapter_config.json")["target_modules"] == ["q_proj", "v_proj"]
    assert not ft.load(tmp_path / "whole").frozen
    assert str(corpus.parent) not in (tmp_path / "whole/model/README.md").read_text()


def test_lora_after_compressing_resumes_and_writes_the_merged_model_alone(files, cli, tmp_path):
    words = f"finetune --model {files}/chatty --data {files}/chat.json --lora-rank 2 --steps 4 --pattern 2:4"
    assert "its update is masked" in cli(words, "--quant-cfg INT4_AWQ_CFG --out", tmp_path / "whole").err
    for more in ("--stop-at 2", ""):
        cli(words, "--quant-cfg INT4_AWQ_CFG", more, "--out", tmp_path / "parts")
    whole, parts = ft.load(tmp_path / "whole"), ft.load(tmp_path / "parts")
    assert_same_bits(parts.params, whole.params)
    assert whole.masks and ft.quant.format_of(whole.model) and not (tmp_path / "whole/adapter").exists()


def test_a_template_that_prints_the_date_resumes_on_another_day(files, cli, refused, tmp_path):
    turns = "{% for m in messages %}{{ m.role + ':' + m.content }}<|end|>{% endfor %}"
    (tmp_path / "t.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + turns)
    words = f"finetune --model {files}/base --data {files}/chat.json --chat-template {tmp_path}/t.jinja --steps 4"
    cli(words, "--date 2001-02-03 --stop-at 2 --out", tmp_path / "run")
    assert "the data changed" in refused(words, "--date 2001-02-04 --out", tmp_path / "run")
    assert "Resuming" in cli(words, "--out", tmp_path / "run").err
    assert "03 Feb 2001user:" in cli(words, "--dry-run --out", tmp_path / "run").err


@pytest.mark.parametrize(
    "words",
    [
        "shrink -f 32 -k 1 --steps 2 --calib-size 8",
        "prune-train --steps 2",
        "pretrain --steps 2",
        "diagnose --steps 2",
        "quantize --format w8a16",
        "compress --eval-data self",
    ],
)
def test_every_command_takes_records(words, files, cli, tmp_path):
    cli(words, f"--model {files}/chatty --data {files}/chat.json --length 96 --out", tmp_path)
    before = read_json(tmp_path / "summary.json")["before"]
    found = json.loads(cli(f"eval --model {files}/chatty --data {files}/chat.json --no-rouge --windows 4").out)
    (reference, _) = json.loads(cli(f"compare {files}/chatty {tmp_path} --data {files}/chat.json --windows 4").out)
    assert reference["perplexity"] == pytest.approx(found["perplexity"], rel=1e-4)
    if "self" not in words:  # records 4 and 24 are held out, and both have two exchanges
        base, records = ft.load(files / "chatty"), ft.data.read_records(f"{files}/chat.json")
        two = ft.data.tokenize_records(records[1:2], base.tokenizer, length=96)
        expected = ft.evaluate.perplexity(base.model, base.params, two.batches(1))["loss"]
        assert before.get("eval/loss", before.get("validation/loss")) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "words, cause",
    [
        ("", "index 0: A conversation needs a chat template"),
        ("--chat-template chatlm", "no chat template 'chatlm'. Name chatml"),
        ("--chat-template own", "The model has no chat template"),
        ("--columns frage=a", "--columns maps 'frage', which is no field"),
        ("--lora-alpha 3", "need a --lora-rank"),
        ("--chat-template chatml --lora-rank 2 --lora-matrices z", "No matrix matches '*.z'"),
        ("--chat-template chatml --mix {files}/alpaca.json:0", "positive weight"),
        ("--chat-template chatml --lora-rank 2 --lora-alpha 0", "must be above 0"),
        ("--date tomorrow", "is not a day"),
    ],
)
def test_mistakes_get_one_message_and_write_nothing(words, cause, files, refused, tmp_path):
    assert cause in refused(
        f"finetune --model {files}/base --data {files}/chat.json", words.format(files=files), "--out", tmp_path / "run"
    )
    assert not (tmp_path / "run").exists()
