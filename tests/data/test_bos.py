"""Each window starts as the model expects: with BOS, if its tokenizer adds one."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import functrain as ft
import llama_cpp
from functrain.data import Text
from helpers import CONFIGS, bundle_of, stock

BOS, EOS = 256, 257


def model_with(folder, template="<s> $A", eos="</s>"):
    """A tiny Llama whose tokenizer reads bytes, and wraps a text in `template`."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: place for place, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", BOS), ("</s>", EOS)])
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token=eos).save_pretrained(folder / "words")
    config = CONFIGS["llama"] | {"vocab_size": 258, "bos_token_id": BOS, "eos_token_id": EOS}
    return replace(bundle_of(config), tokenizer=ft.io.load_tokenizer(folder / "words"))


@pytest.fixture
def base(tmp_path):
    return model_with(tmp_path)


@pytest.fixture
def documents(tmp_path):
    texts = [f"Document {number}." + " More" * (number % 7) for number in range(120)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return tmp_path / "a.jsonl", texts


def targets_of(batches):
    return [token for batch in batches for token in batch["targets"][batch["weights"] > 0].tolist()]


def assert_started(batches):
    assert batches and BOS not in targets_of(batches)
    for batch in batches:
        assert (batch["inputs"][:, 0] == BOS).all() and (batch["inputs"][:, 1] != BOS).all()


@pytest.mark.parametrize("template", ["<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize("kind", ["packed", "unpacked", "stream", "shards"])
def test_every_row_starts_with_bos_and_each_other_token_is_a_target_once(kind, template, documents, tmp_path):
    (file, texts), tokenizer = documents, model_with(tmp_path, template).tokenizer
    text = Text(file, streaming=kind == "stream")
    if kind == "shards":
        ft.data.write_shards(text, tokenizer, text := str(tmp_path / "shards"))
    how = {"length": 48 if kind == "unpacked" else 16, "batch_size": 1, "pack": kind != "unpacked", "shuffle": False}
    data = ft.data.prepare(text, tokenizer, **how)
    for batches in (data.leading(100), data.held_out, data.calibration(9), [data.source(None)[0]]):
        assert_started(batches)
    assert_started(ft.data.prepare(str(tmp_path / "a.jsonl"), tokenizer, eval_text=text, **how).held_out)
    assert_started(list(ft.data.windows(text, tokenizer, length=16)))

    rows = ft.data.prepare(text, tokenizer, eval_windows=0, **how).leading(100)
    expected = [token for text in texts for token in [*tokenizer.stock(text, add_special_tokens=False).input_ids, EOS]]
    assert targets_of(rows) == expected[: len(targets_of(rows))]
    assert all(batch["inputs"].shape[1] == 16 for batch in rows) or kind == "unpacked"


@pytest.mark.parametrize("written", ["{}", "<s>{}"])
def test_documents_have_the_ids_that_transformers_gives_them(written, base, tmp_path):
    texts = ["One.", "Two and", "three."]
    (tmp_path / "a.json").write_text(json.dumps([written.format(text) for text in texts]))
    expected = [token for text in texts for token in [*base.tokenizer.stock(text).input_ids, EOS]][:-1]
    (batch,) = ft.data.windows(str(tmp_path / "a.json"), base.tokenizer, length=len(expected))
    assert batch["inputs"][0].tolist() == expected[:-1] and batch["weights"].sum() == len(expected) - 3


def test_where_bos_is_eos_one_token_parts_two_documents(tmp_path):
    tokenizer = model_with(tmp_path, "</s> $A").tokenizer
    (tmp_path / "a.json").write_text(json.dumps(["One.", "Two."]))
    (batch,) = ft.data.windows(str(tmp_path / "a.json"), tokenizer, length=10)
    assert tokenizer.stock.decode(batch["inputs"][0]) == "</s>One.</s>Two" and batch["weights"].all()


def test_shards_from_a_tool_that_wrote_no_bos_get_one_in_each_row(base, tmp_path):
    np.arange(200, dtype="<u2").tofile(tmp_path / "a.bin")
    data = ft.data.prepare(str(tmp_path / "a.bin"), base.tokenizer, length=10, batch_size=2, shuffle=False)
    assert_started(data.held_out)
    assert data.source(None)[0]["inputs"].tolist() == [[BOS, *range(1, 10)], [BOS, *range(11, 20)]]


def test_sampled_and_general_text_start_with_bos(base, tmp_path):
    assert_started(ft.data.general_windows(base))
    ft.data.write_own_text(base, tmp_path / "self.jsonl", 9, 16)
    stored = [json.loads(line)["input_ids"] for line in (tmp_path / "self.jsonl").read_text().splitlines()]
    sampled = ft.data.Text(tmp_path / "self.jsonl", column="input_ids")
    data = ft.data.prepare(sampled, base.tokenizer, length=16, batch_size=1, eval_windows=0)
    assert_started(data.calibration(8))
    assert [batch["inputs"][0].tolist() for batch in data.calibration(8)] == [ids[:-1] for ids in stored[:8]]


def test_eval_and_compare_give_transformers_loss_behind_bos(base, cli, corpus, tmp_path):
    ft.save(folder := tmp_path / "model", base)
    ids = torch.tensor(base.tokenizer.stock(corpus.read_text()).input_ids[:100]).view(5, 20)
    ids[:, 0] = BOS
    expected = float(stock(folder)(ids, labels=ids).loss.detach().exp())
    flags = ("--length 20 --windows 5 --data", corpus)
    assert json.loads(cli("eval --model", folder, *flags).out)["perplexity"] == pytest.approx(expected, rel=1e-4)
    assert json.loads(cli("compare", folder, folder, *flags).out)[1]["perplexity"] == pytest.approx(expected, rel=1e-4)


@llama_cpp.needs_llama_cpp
@pytest.mark.hub
def test_our_windows_are_those_of_llama_perplexity(corpus, tmp_path):
    from transformers import AutoTokenizer

    words = AutoTokenizer.from_pretrained("openai-community/gpt2", add_bos_token=True)
    words.save_pretrained(tmp_path / "words")
    tokenizer = ft.io.load_tokenizer(tmp_path / "words")
    assert tokenizer.encode("", special=True) == [50256]
    base = replace(bundle_of(CONFIGS["llama"] | {"vocab_size": 50257}), tokenizer=tokenizer)
    ft.save(file := tmp_path / "model.gguf", base, dtype="float32")
    flags = ["-c", 32, "-b", 32, "--chunks", 3, "-t", 1, "--no-warmup", "--save-all-logits", tmp_path / "logits"]
    llama_cpp.run("llama-perplexity", "-m", file, "-f", corpus, *flags)
    row = np.dtype([("scale", "f4"), ("least", "f4"), ("codes", "u2", 50258)])
    saved = np.fromfile(tmp_path / "logits", row, offset=20 + 4 * 96)
    theirs = torch.tensor(saved["least"][:, None] + saved["scale"][:, None] * saved["codes"][:, :-1])
    (batch,) = ft.data.windows(str(corpus), tokenizer, length=32, limit=3, batch_size=3)
    ours = base.model.apply(base.params, batch["inputs"])[:, 16:].log_softmax(2).flatten(0, 1)
    assert (ours - theirs).abs().max() < 0.02
