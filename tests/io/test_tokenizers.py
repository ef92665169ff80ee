"""A tokenizer gives the same ids and text wherever it is stored, and its files hold nothing private."""

import json
import shutil
from dataclasses import replace

import pytest
import tokenizers
from tokenizers import Regex, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer

import functrain as ft
from helpers import CONFIGS, read_json, snapshot

TEXT = "In 2023 and 12345 more,\n\n1 café"
END = "<|endoftext|>"


def source_folder(folder, family, tokenizer_config, post_processor=None):
    """A model whose tokenizer.json splits numbers after three digits, which the class GPT2Tokenizer would not."""
    ft.save(folder, ft.load(CONFIGS[family] | {"vocab_size": 320}))
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, special_tokens=[END], show_progress=False)
    backend.train_from_iterator(["In 2023 and 12345 more"] * 2, trainer)
    digits = pre_tokenizers.Split(Regex(r"\p{N}{1,3}"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
    backend.decoder = decoders.ByteLevel()
    if post_processor:
        backend.post_processor = post_processor
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return folder


def stored_everywhere(bundle, source, folder):
    """Return the folders in which a model, an adapter and a checkpoint keep the bundle's tokenizer."""
    ft.save(folder / "model", bundle)
    ft.io.save_adapter(folder / "adapter", ft.overlays.lora(bundle, 2), str(source))
    state = ft.make_step(ft.losses.next_token(bundle.model), ft.optim.adamw(1e-3)).init(bundle.params)
    ft.io.save_checkpoint(folder / "checkpoint", state, bundle=bundle)
    return [folder / "model", folder / "adapter", folder / "checkpoint/files"]


@pytest.mark.parametrize(
    "family, tokenizer_config",
    [
        ("granite", {"tokenizer_class": "GPT2Tokenizer", "eos_token": END}),  # transformers passes over the class
        ("qwen2", {"tokenizer_class": "GPT2Tokenizer", "eos_token": END}),  # it takes the model's class
        ("gpt2", {"model_max_length": 64}),  # only config.json tells the class, and only the class tells the EOS
    ],
)
def test_a_model_an_adapter_and_a_checkpoint_give_the_ids_of_the_source(family, tokenizer_config, tmp_path):
    source = source_folder(tmp_path / "source", family, tokenizer_config)
    expected = AutoTokenizer.from_pretrained(source)
    for folder in stored_everywhere(ft.load(source), source, tmp_path):
        stored = AutoTokenizer.from_pretrained(folder)
        assert (stored.encode(TEXT), stored.eos_token) == (expected.encode(TEXT), END), folder
    for bundle in (ft.load(tmp_path / "adapter"), ft.load_checkpoint(tmp_path / "checkpoint").bundle):
        assert bundle.tokenizer.encode(TEXT) == expected.encode(TEXT)


def test_a_tokenizer_keeps_its_ids_and_its_eos_beside_a_model_of_another_type(tmp_path):
    source = source_folder(tmp_path / "source", "gpt2", {})
    ft.save(tmp_path / "other", ft.load("tiny-granite", tokenizer=source))
    stored = AutoTokenizer.from_pretrained(tmp_path / "other")
    assert (stored.encode(TEXT), stored.eos_token) == (AutoTokenizer.from_pretrained(source).encode(TEXT), END)


@pytest.mark.hub
def test_granites_tokenizer_is_the_same_in_an_adapter(tmp_path):
    name = "ibm-granite/granite-4.0-350m"
    bundle = replace(ft.load("tiny-llama"), tokenizer=ft.io.load_tokenizer(name))
    ft.io.save_adapter(tmp_path / "adapter", ft.overlays.lora(bundle, 2), name)
    expected = AutoTokenizer.from_pretrained(name).encode(TEXT)
    assert AutoTokenizer.from_pretrained(tmp_path / "adapter").encode(TEXT) == expected


def test_an_adapter_does_not_inherit_the_template_of_the_one_that_it_replaces(tmp_path):
    base = ft.load("tiny-llama")
    ft.io.save_adapter(tmp_path / "adapter", ft.overlays.lora(base.with_chat_template("plain"), 2), "me/base")
    (tmp_path / "adapter/notes.txt").write_text("mine")
    ft.io.save_adapter(tmp_path / "adapter", ft.overlays.lora(base, 2), "me/base")
    assert AutoTokenizer.from_pretrained(tmp_path / "adapter").chat_template is None
    assert (tmp_path / "adapter/notes.txt").exists()


@pytest.mark.parametrize("family", ["llama", "granite", "qwen3"])
def test_added_tokens_decode_as_they_were_typed(family, tmp_path):
    source = source_folder(tmp_path / "source", family, {"tokenizer_class": "GPT2Tokenizer", "eos_token": END})
    bundle = ft.load(source).with_tokens(["café", "ü.*"]).with_tokens(["Łódź", "汉字"])
    text = "café, ü.* Łódź 汉字 cafés é ü"
    ids = bundle.tokenizer.encode(text)
    assert ids[0] == ft.load(source).tokenizer.size and bundle.tokenizer.decode(ids) == text
    for folder in stored_everywhere(bundle, source, tmp_path):
        stored = AutoTokenizer.from_pretrained(folder)
        assert (stored.encode(text), stored.decode(ids)) == (ids, text), folder


def test_a_token_that_transformers_would_garble_for_qwen2_is_refused(tmp_path):
    source = source_folder(tmp_path / "source", "qwen2", {"eos_token": END})
    with pytest.raises(ft.InputError, match="'café' cannot be added"):
        ft.load(source).with_tokens(["café"])
    ft.save(tmp_path / "model", ft.load(source).with_tokens(["汉字"]))
    stored = AutoTokenizer.from_pretrained(tmp_path / "model")
    assert stored.decode(stored.encode("汉字")) == "汉字"


def test_a_prompt_does_not_end_in_the_eos_that_a_tokenizer_appends(tmp_path):
    wrapping = processors.TemplateProcessing(single=f"{END} $A {END}", special_tokens=[(END, 0)])
    source = source_folder(tmp_path / "source", "granite", {"eos_token": END}, wrapping)
    *prompt, end = AutoTokenizer.from_pretrained(source).encode(TEXT)
    assert end == 0 and ft.load(source).tokenizer.encode(TEXT, special=True) == prompt


@pytest.mark.parametrize("added", [[], ["<new>"]])
def test_no_neighbour_and_no_path_leaves_with_a_tokenizer(added, tmp_path):
    paths = dict.fromkeys(("name_or_path", "tokenizer_file", "merges_file", "trained_on"), "/home/CANARY/x")
    config = paths | {"vocab_file": "CANARY/vocab.json", "token": "hf_CANARY", "eos_token": END, "sep_token": "/s"}
    source = source_folder(tmp_path / "CANARY", "granite", config)
    (source / "additional_chat_templates").mkdir()
    for name in ("tokenizer_notes.txt", "customers.model", "vocab.csv", "additional_chat_templates/notes.md"):
        (source / name).write_text("CANARY")
    bundle = replace(ft.load(source), files={})
    bundle = bundle.with_tokens(added) if added else bundle
    assert bundle.tokenizer.files.keys() == {"tokenizer.json", "tokenizer_config.json"}
    for folder in stored_everywhere(bundle, source, tmp_path):
        assert not [file for file, content in snapshot(folder).items() if b"CANARY" in content]
        assert read_json(folder / "tokenizer_config.json")["sep_token"] == "/s"


def test_a_sentencepiece_model_forgets_the_files_that_it_was_trained_on(tmp_path):
    from transformers.utils.sentencepiece_model_pb2_new import ModelProto

    model = ModelProto()
    model.pieces.add(piece="▁a", score=-1.5)
    model.trainer_spec.character_coverage = 0.5
    model.trainer_spec.user_defined_symbols.extend(f"<unused{number}>" for number in range(99))
    model.trainer_spec.pad_id = -1
    model.normalizer_spec.name = "identity"
    expected = model.SerializeToString()
    model.trainer_spec.input.append("/home/me/customers.txt")
    model.trainer_spec.model_prefix = "/home/me/acme"
    model.normalizer_spec.normalization_rule_tsv = "/home/me/rules.tsv"
    source = source_folder(tmp_path / "source", "granite", {"eos_token": END})
    (source / "tokenizer.model").write_bytes(model.SerializeToString())
    assert ft.load(source).tokenizer.files["tokenizer.model"] == expected

    shutil.copytree(source, tmp_path / "tiktoken")
    (tmp_path / "tiktoken/tokenizer.model").write_bytes(b"IQ== 0\nIg== 1\nIw== 2\n")
    assert ft.load(tmp_path / "tiktoken").tokenizer.files["tokenizer.model"] == b"IQ== 0\nIg== 1\nIw== 2\n"
