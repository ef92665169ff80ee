"""A GGUF file's tokenizer is rebuilt with the `tokenizers` library, so that it gives the same ids as llama.cpp."""

import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gguf import TokenType

from functrain._files import write_files
from functrain.errors import InputError
from functrain.io._gguf.vocabulary import (
    BYTE_TOKENS,
    DIGIT_SPLIT,
    GPT2_SPLIT,
    NO_MERGE,
    OTHER_SPECIAL_KEYS,
    PRE_TOKENIZERS,
    PREFIX,
    STOP_KEYS,
    PreTokenizer,
)
from functrain.text._byte_level import decode_verbatim
from functrain.text._tokenizer import ByteTokenizer, Tokenizer, tokenizer_in
from functrain.text._tokenizer_files import CONFIG, GENERIC_CLASS, RULES


def special_ids(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the ids of the special tokens as a Hugging Face config has them."""
    stop_keys = [f"{PREFIX}{name}_token_id" for name in STOP_KEYS]
    stops = [fields[key] for key in stop_keys if key in fields]
    eos = stops[0] if len(stops) == 1 else (stops or None)
    return {"bos_token_id": fields.get(f"{PREFIX}bos_token_id"), "eos_token_id": eos, "pad_token_id": None}


def read_vocabulary(file: Path, fields: Mapping[str, Any]) -> Tokenizer | None:
    from tokenizers import processors

    settings = {key.removeprefix(PREFIX): value for key, value in fields.items()}
    if not settings.get("tokens"):
        return None
    tokens = _stored_tokens(settings)
    templates = _chat_templates(fields)
    if _reads_bytes(settings) and len(tokens) == ByteTokenizer.size and not templates:
        return ByteTokenizer()

    backend = backend_of(file, settings)
    config = _tokenizer_config(settings, tokens, templates)
    if _adds_bos(settings):
        bos = {"id": "bos", "ids": [settings.get("bos_token_id")], "tokens": [config["bos_token"]]}
        backend.post_processor = processors.TemplateProcessing(single=["bos", "$A"], special_tokens=[bos])
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), {RULES: backend.to_str().encode(), CONFIG: json.dumps(config).encode()})
        return tokenizer_in(Path(folder))


def _tokenizer_config(settings: Mapping[str, Any], tokens: list[str], templates: Mapping[str, str]) -> dict[str, Any]:
    config: dict[str, Any] = {"tokenizer_class": GENERIC_CLASS}
    if _reads_bytes(settings):
        config = json.loads(ByteTokenizer().files[CONFIG])
    for key, name in (OTHER_SPECIAL_KEYS | {"eos": "eos"}).items():
        token_id = settings.get(f"{key}_token_id")
        if token_id is not None and token_id < len(tokens):
            config[f"{name}_token"] = tokens[token_id]
    if templates.keys() == {"default"}:
        config["chat_template"] = templates["default"]
    elif templates:
        config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    return config


def _adds_bos(settings: Mapping[str, Any]) -> bool:
    """Tell whether llama.cpp puts BOS before a text.

    If the file does not say, it does so for SentencePiece, and for the pre-tokenizers that ignore merges.
    It always does so for Gemma 4.
    """
    if settings["model"] == "gemma4":
        return True
    pre_tokenizer = PRE_TOKENIZERS.get(settings.get("pre", ""))
    by_default = settings["model"] == "llama" or (pre_tokenizer is not None and pre_tokenizer.ignores_merges)
    return bool(settings.get("add_bos_token", by_default))


def _reads_bytes(settings: Mapping[str, Any]) -> bool:
    return bool(settings.get("merges") == [NO_MERGE])


def _chat_templates(fields: Mapping[str, Any]) -> dict[str, str]:
    """Return the file's templates by transformers' names for them, such as default and tool_use."""
    keys = {"default": "tokenizer.chat_template"}
    keys |= {name: f"tokenizer.chat_template.{name}" for name in fields.get("tokenizer.chat_templates", ())}
    return {name: fields[key] for name, key in keys.items() if key in fields}


def _stored_tokens(settings: Mapping[str, Any]) -> list[str]:
    """Return the tokens, without those at the end that only stand for spare rows of the embedding."""
    tokens = list(settings["tokens"])
    while re.fullmatch(r"\[PAD\d+]", tokens[-1]):
        tokens.pop()
    return BYTE_TOKENS + tokens[256:] if _reads_bytes(settings) else tokens


def backend_of(file: Path | str, settings: Mapping[str, Any]) -> Any:
    """Return a `tokenizers.Tokenizer` that does what llama.cpp does with these fields, whose keys have no `PREFIX`."""
    from tokenizers import AddedToken
    from tokenizers import Tokenizer as Backend

    tokens = _stored_tokens(settings)
    if _reads_bytes(settings):
        backend = Backend.from_buffer(ByteTokenizer().files[RULES])
    elif settings["model"] == "llama":
        merges = _merges_by_score(tokens, settings["scores"])
        backend = _sentencepiece(tokens, merges, settings.get("add_space_prefix", True))
    elif settings["model"] == "gemma4":
        backend = _sentencepiece(tokens, _pairs(settings["merges"]), adds_space=False)
    elif settings["model"] == "gpt2" and settings.get("pre") in PRE_TOKENIZERS:
        backend = _byte_level(tokens, settings["merges"], PRE_TOKENIZERS[settings["pre"]])
    else:
        raise InputError(
            f"{file} has a {settings['model']} tokenizer with the pre-tokenizer {settings.get('pre')!r}, which "
            "functrain does not implement. Name the original model's with `tokenizer`."
        )
    for token, kind in zip(tokens, settings.get("token_type", ()), strict=False):
        if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED):
            backend.add_tokens([AddedToken(token, special=kind != TokenType.USER_DEFINED, normalized=False)])
    decode_verbatim(backend, [token.content for token in backend.get_added_tokens_decoder().values()])
    return backend


def _pairs(merges: list[str]) -> list[Any]:
    return [tuple(merge.split(" ")) for merge in merges]


def _merges_by_score(tokens: list[str], scores: list[float]) -> list[Any]:
    from transformers.tokenization_utils_base import generate_merges

    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    return list(generate_merges(vocabulary, dict(zip(tokens, scores, strict=False))))


def _sentencepiece(tokens: list[str], merges: list[Any], adds_space: bool) -> Any:
    from tokenizers import Tokenizer as Backend
    from tokenizers import decoders, models, normalizers

    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    normalizer_steps: list[Any] = [normalizers.Replace(" ", "▁")]
    decoder_steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space:
        normalizer_steps.insert(0, normalizers.Prepend("▁"))
        decoder_steps.append(decoders.Strip(" ", 1))

    backend = Backend(models.BPE(vocabulary, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence(normalizer_steps)
    backend.decoder = decoders.Sequence(decoder_steps)
    return backend


def _byte_level(tokens: list[str], merges: list[str], pre_tokenizer: PreTokenizer) -> Any:
    from tokenizers import Regex, decoders, models, pre_tokenizers
    from tokenizers import Tokenizer as Backend

    steps: list[Any] = []
    for split in pre_tokenizer.splits:
        if split == DIGIT_SPLIT:
            steps.append(pre_tokenizers.Digits(individual_digits=True))
        elif split != GPT2_SPLIT:  # That one is a part of the last step.
            steps.append(pre_tokenizers.Split(Regex(split), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=GPT2_SPLIT in pre_tokenizer.splits))

    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    backend = Backend(models.BPE(vocabulary, _pairs(merges), ignore_merges=pre_tokenizer.ignores_merges))
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = decoders.ByteLevel()
    return backend
