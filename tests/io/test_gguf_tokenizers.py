"""Tokenizers, chat templates and stop tokens in GGUF files, against llama.cpp."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import GemmaTokenizer, PreTrainedTokenizerFast, Qwen3_5Tokenizer
from transformers.tokenization_utils_base import generate_merges

import functrain as ft
from functrain.io._gguf.header import read_header
from functrain.io._gguf.vocabulary import PRE_TOKENIZERS
from helpers import CONFIGS
from llama_cpp import SOURCE, answer_of_server, needs_converter, needs_llama_cpp, run, token_ids
from wrapped_families import FAMILIES

TEXT = (
    "def f(x):\n\tif x  >= 1024:\r\n        return   12345678 * 3.14  # I'M don't\n\n\n"
    "naïve Café Ünï 🙂👩‍💻 汉字和中文。HelloWorld a/b/\n     7 spaces   "
)


def saved(backend, folder, **settings):
    PreTrainedTokenizerFast(tokenizer_object=backend, **{"eos_token": "<|end|>"} | settings).save_pretrained(folder)
    return ft.load(CONFIGS["llama"], tokenizer=folder)


def byte_level(*steps, whole_pieces=False):
    backend = tokenizers.Tokenizer(models.BPE(ignore_merges=whole_pieces))
    # Trained on whole lines, so that merges cross the places where each pre-tokenizer splits.
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, max_token_length=5, show_progress=False)
    backend.train_from_iterator([TEXT] * 2, trainer)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, backend.pre_tokenizer])
    return backend


def sentencepiece(missing_merges=0):
    pieces = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁▁", "re", "et", "ret", "▁r", "▁ret", "12"]
    vocab = {piece: place for place, piece in enumerate([*pieces, *"▁retun12é"])}
    merges = generate_merges(vocab, {piece: -place for piece, place in vocab.items()})
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges[: len(merges) - missing_merges], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return backend


def assert_tokenizes_alike(bundle, expected, tmp_path):
    ft.save(file := tmp_path / "m.gguf", bundle)
    assert token_ids(file, TEXT, tmp_path) == expected
    assert ft.load(file).tokenizer.encode(TEXT, special=True) == expected


@needs_llama_cpp
@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "EleutherAI/pythia-70m"]
)
def test_real_tokenizers(name, tmp_path):
    bundle = ft.load(CONFIGS["llama"] | {"vocab_size": 50304}, tokenizer=name)
    if "SmolLM2" in name:  # as it comes with its own model, whose file has a rule that transformers drops
        bundle = replace(bundle, tokenizer=ft.load(name, weights="shapes").tokenizer)
    own = tokenizers.Tokenizer.from_buffer(bundle.tokenizer.files["tokenizer.json"])
    assert_tokenizes_alike(bundle, own.encode(TEXT).ids, tmp_path)


@needs_llama_cpp
@pytest.mark.parametrize("name", ["llama-bpe", "dbrx", "qwen2", "qwen35", "tekken", "gpt-4o"])
def test_each_pre_tokenizers_name(name, tmp_path):
    (regex,), whole_pieces = PRE_TOKENIZERS[name]
    backend = byte_level(pre_tokenizers.Split(Regex(regex), "isolated"), whole_pieces=whole_pieces)
    assert_tokenizes_alike(saved(backend, tmp_path / "t"), backend.encode(TEXT).ids, tmp_path)


@needs_llama_cpp
def test_sentencepiece(tmp_path):
    bundle = saved(backend := sentencepiece(), tmp_path / "t", bos_token="<s>", unk_token="<unk>")
    assert_tokenizes_alike(bundle, backend.encode(TEXT).ids, tmp_path)


@needs_llama_cpp
def test_bytes_with_an_added_token(tmp_path):
    bundle = ft.load("tiny-llama").with_tokens(["Hello"])
    expected = bundle.tokenizer.encode(TEXT)
    assert 256 in expected
    assert_tokenizes_alike(bundle, expected, tmp_path)


def gemma(folder, **settings):
    """A tokenizer of Gemma's class whose last token, as in Gemma 3 1B, is for images and has no row."""
    model = json.loads(sentencepiece().to_str())["model"]
    merges = [tuple(pair) for pair in model["merges"]]
    stock = GemmaTokenizer(model["vocab"], merges, bos_token="<s>", add_bos_token=True, **settings)
    rows = len(stock)
    stock.add_tokens(["<image_soft_token>"], special_tokens=True)
    stock.save_pretrained(folder)
    return stock, ft.load(CONFIGS["gemma3_text"], tokenizer=folder, vocab=rows)


@needs_llama_cpp
def test_a_special_token_past_the_last_row_is_left_out(tmp_path):
    stock, bundle = gemma(tmp_path / "t")
    assert_tokenizes_alike(bundle, stock.encode(TEXT), tmp_path)
    assert ft.load(tmp_path / "m.gguf").tokenizer.size == bundle.model.vocab == len(stock) - 1


def test_a_token_past_the_last_row_is_not_left_out_if_text_needs_it(tmp_path):
    _, in_template = gemma(tmp_path / "t", chat_template="<image_soft_token>{{ messages[0].content }}")
    with pytest.raises(ft.InputError, match="needs a row for '<image_soft_token>'"):
        ft.save(tmp_path / "m.gguf", in_template)
    with pytest.raises(ft.InputError, match="needs a row for"):
        ft.save(tmp_path / "m.gguf", ft.load("tiny-llama", tokenizer=tmp_path / "t", vocab=270))


@needs_llama_cpp
def test_a_tokenizer_that_appends_eos_gives_a_file_that_runs(tmp_path):
    backend = sentencepiece()
    backend.add_special_tokens(["<|end|>"])
    ends = [(token, backend.token_to_id(token)) for token in ("<s>", "<|end|>")]
    backend.post_processor = processors.TemplateProcessing(single="<s> $A <|end|>", special_tokens=ends)
    bundle = saved(backend, tmp_path / "t", bos_token="<s>", unk_token="<unk>")
    assert_tokenizes_alike(bundle, backend.encode(TEXT).ids[:-1], tmp_path)
    run("llama-completion", "-m", tmp_path / "m.gguf", "-p", "return", "-n", 2, "-t", 1, "-no-cnv")


@needs_llama_cpp
def test_an_added_token_with_an_accent_is_read_back_as_text(tmp_path):
    backend = byte_level(pre_tokenizers.Split(Regex(PRE_TOKENIZERS["qwen2"].splits[0]), "isolated"))
    backend.decoder = decoders.ByteLevel()
    bundle = saved(backend, tmp_path / "t").with_tokens(["naïve"])
    ids = bundle.tokenizer.encode(TEXT)
    assert bundle.tokenizer.size - 1 in ids
    assert_tokenizes_alike(bundle, ids, tmp_path)
    assert ft.load(tmp_path / "m.gguf").tokenizer.decode(ids) == TEXT


def test_a_tokenizer_that_llama_cpp_lacks_is_refused(tmp_path):
    lowering, stripping = byte_level(), byte_level()
    lowering.normalizer = normalizers.Lowercase()
    stripping.add_tokens([tokenizers.AddedToken("<mask>", lstrip=True)])
    cases = {
        "no name for its pre-tokenizer": byte_level(pre_tokenizers.Split(Regex("[aeiou]"), "isolated")),
        "Lowercase": lowering,
        "'<mask>' depends on the text": stripping,
        "WordPiece": tokenizers.Tokenizer(models.WordPiece({"a": 0, "[UNK]": 1}, unk_token="[UNK]")),
        "not those of a SentencePiece": sentencepiece(missing_merges=1),
    }
    for place, (cause, backend) in enumerate(cases.items()):
        with pytest.raises(ft.InputError, match=cause):
            ft.save(tmp_path / "m.gguf", saved(backend, tmp_path / str(place)))
    with pytest.raises(ft.InputError, match="its settings give other ids"):
        backend = byte_level(pre_tokenizers.Split(Regex(PRE_TOKENIZERS["qwen2"].splits[0]), "isolated"))
        ft.save(tmp_path / "m.gguf", saved(backend, tmp_path / "split", split_special_tokens=True))
    assert not (tmp_path / "m.gguf").exists()


def test_a_space_that_llama_cpp_adds_after_special_tokens_gets_a_warning(tmp_path, caplog):
    backend = sentencepiece()
    backend.normalizer, backend.pre_tokenizer = None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    ft.save(tmp_path / "m.gguf", saved(backend, tmp_path / "t", bos_token="<s>", unk_token="<unk>"))
    assert "a space after each special token" in caplog.text


def test_every_chat_template_is_read_back(tmp_path):
    templates = {"default": "{{ messages[0].content }}", "tool_use": "{{ tools }}"}
    ft.save(tmp_path / "m.gguf", saved(sentencepiece(), tmp_path / "t", bos_token="<s>", chat_template=templates))
    assert ft.load(tmp_path / "m.gguf").tokenizer.stock.chat_template == templates


def test_every_stop_token_is_kept(tmp_path):
    bundle = replace(ft.load("tiny-llama"), files={"generation_config.json": b'{"eos_token_id": [7, 9]}'})
    ft.save(tmp_path / "m.gguf", bundle)
    assert set(ft.io.stop_tokens(ft.load(tmp_path / "m.gguf"))) == {0, 7, 9}
    with pytest.raises(ft.InputError, match="holds three"):
        ft.save(tmp_path / "n.gguf", replace(bundle, config=bundle.config | {"eos_token_id": 3}))


@needs_llama_cpp
@pytest.mark.hub
def test_llama_server_answers_and_stops_at_the_end_of_the_turn(cli, tmp_path):
    cli("export HuggingFaceTB/SmolLM2-135M-Instruct --export-dtype float16 --out", file := tmp_path / "chat.gguf")
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    found, tokenizer = answer_of_server(file, messages), ft.io.load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert found["choices"][0]["finish_reason"] == "stop" and "Paris" in found["choices"][0]["message"]["content"]
    prompt = tokenizer.stock.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert found["usage"]["prompt_tokens"] == len(tokenizer.encode(prompt))
    modelfile = Path(tmp_path, "Modelfile").read_text()
    assert modelfile.startswith("FROM ./chat.gguf\n") and 'PARAMETER stop "<|im_end|>"' in modelfile
    assert all(part in modelfile for part in prompt.split(messages[0]["content"]))


def of_family(family, tokenizer, folder):
    """Return fresh weights of a family's small config, with a row for each token."""
    tokenizer.save_pretrained(folder)
    config = FAMILIES[family].get("text_config", FAMILIES[family])
    config = {"model_type": f"{family}_text", **config, "vocab_size_per_layer_input": len(tokenizer)}
    config |= {"max_position_embeddings": 1024} | dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    return ft.load(config, tokenizer=folder, vocab=len(tokenizer))


@needs_llama_cpp
def test_qwen3_5s_own_class_keeps_combining_marks_in_a_word(tmp_path):
    text = "नमस्ते दुनिया"
    backend = byte_level()
    backend.train_from_iterator([text] * 2, trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet()))
    model = json.loads(backend.to_str())["model"]
    stock = Qwen3_5Tokenizer(vocab=model["vocab"], merges=[tuple(pair) for pair in model["merges"]])
    ft.save(tmp_path / "m.gguf", of_family("qwen3_5", stock, tmp_path / "t"))
    assert token_ids(tmp_path / "m.gguf", text, tmp_path) == stock.encode(text)


@needs_llama_cpp
def test_ignoring_merges_is_no_obstacle_if_they_reach_every_token(tmp_path):
    """gpt-oss's tokenizer ignores them, and llama.cpp's `gpt-4o` does not."""
    backend = byte_level(pre_tokenizers.Split(Regex(PRE_TOKENIZERS["gpt-4o"].splits[0]), "isolated"), whole_pieces=True)
    assert_tokenizes_alike(saved(backend, tmp_path / "t"), backend.encode(TEXT).ids, tmp_path)

    rules = json.loads(backend.to_str())
    rules["model"]["vocab"]["zzz"] = len(rules["model"]["vocab"])
    with pytest.raises(ft.InputError, match="no name for its pre-tokenizer"):
        ft.save(tmp_path / "n.gguf", saved(tokenizers.Tokenizer.from_str(json.dumps(rules)), tmp_path / "u"))


@needs_llama_cpp
@needs_converter
def test_gemma_4s_real_vocabulary_is_written_as_the_converter_writes_it(tmp_path):
    def vocabulary_in(file):
        fields, _ = read_header(file)
        return {key.removeprefix("tokenizer.ggml."): field.value for key, field in fields.items()}

    theirs = vocabulary_in(SOURCE / "models/ggml-vocab-gemma-4.gguf")
    # These are the control tokens, the bytes, the commonest pieces and the commonest characters.
    kept = [*range(5000), *range(236_743, 238_000)]
    theirs |= {key: [theirs[key][place] for place in kept] for key in ("tokens", "token_type")}
    vocab = {token: place for place, token in enumerate(theirs["tokens"])}
    theirs["merges"] = [
        merge for merge in theirs["merges"] if {*merge.split(" "), merge.replace(" ", "")} <= vocab.keys()
    ]
    stock = GemmaTokenizer(vocab, [tuple(merge.split(" ")) for merge in theirs["merges"]], add_bos_token=True)
    added = [token for token, kind in zip(theirs["tokens"], theirs["token_type"], strict=True) if kind in (3, 4)]
    stock.add_tokens(added, special_tokens=True)
    assert_tokenizes_alike(of_family("gemma4", stock, tmp_path / "t"), stock.encode(TEXT), tmp_path)
    ours = vocabulary_in(tmp_path / "m.gguf")
    for key in ("model", "tokens", "token_type", "merges", "bos_token_id", "eos_token_id", "add_bos_token"):
        assert ours[key] == theirs[key], key


@needs_llama_cpp
@needs_converter
@pytest.mark.parametrize(
    ("family", "template", "end_of_turn"),
    [
        ("qwen3_5", "Qwen3.5-4B", "<|im_end|>"),
        ("gemma4", "google-gemma-4-31B-it", "<turn|>"),
        ("lfm2", "LFM2.5-Instruct", "<|im_end|>"),
        ("gpt_oss", "openai-gpt-oss-120b", "<|return|>"),
        ("granitemoehybrid", "ibm-granite-granite-4.0", "<|end_of_text|>"),
        ("ministral3", "mistralai-Ministral-3-14B-Reasoning-2512", "</s>"),
    ],
)
def test_the_makers_chat_templates_give_the_server_our_prompt_and_end_of_turn(family, template, end_of_turn, tmp_path):
    template = (SOURCE / f"models/templates/{template}.jinja").read_text()
    backend = byte_level(pre_tokenizers.Split(Regex(PRE_TOKENIZERS["dbrx"].splits[0]), "isolated"))
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(re.findall(r"<\|\w+\|?>|<\w+\|>|\[/?[A-Z_]{4,}]", template))
    backend.add_special_tokens(["<s>", "</s>"])
    stock = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)
    ft.save(file := tmp_path / "m.gguf", of_family(family, stock, tmp_path / "t"))

    stops = set(re.findall(r'PARAMETER stop "(.*)"', (tmp_path / "Modelfile").read_text()))
    assert stops == {"</s>", end_of_turn}
    messages = [{"role": "user", "content": "Hello"}]
    settings = {"enable_thinking": False}
    bias = {"logit_bias": [[stock.convert_tokens_to_ids(end_of_turn), 100]]}
    answer = answer_of_server(file, messages, chat_template_kwargs=settings, **bias)
    prompt = stock.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **settings)
    assert answer["usage"]["prompt_tokens"] == len(stock.encode(prompt))
    assert (answer["choices"][0]["finish_reason"], answer["usage"]["completion_tokens"]) == ("stop", 1)
