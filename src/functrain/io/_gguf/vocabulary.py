"""A tokenizer as GGUF metadata, and back. llama.cpp knows each way to split text by a name, and checks nothing."""

import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, TokenType

from functrain._files import write_files
from functrain.errors import InputError
from functrain.models._bundle import Bundle, stop_tokens, tokenizer_of
from functrain.text._byte_level import byte_alphabet, decode_verbatim
from functrain.text._tokenizer import ByteTokenizer, HFTokenizer, Tokenizer, tokenizer_in

_ENDINGS, _GAPS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _words(digits: str) -> str:
    return rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_GAPS}"


def _cased_words(digits: str, ending: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_GAPS}"


_GPT2, _DIGITS = "GPT-2's", "each digit"
_SPLITS: dict[str, tuple[tuple[str, ...], bool]] = {
    **dict.fromkeys(("gpt-2", "olmo", "mpt", "phi-2"), ((_GPT2,), False)),
    **dict.fromkeys(("smollm", "starcoder", "refact", "command-r"), ((_DIGITS, _GPT2), False)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), ((_words("{1,3}"),), True)),
    **dict.fromkeys(("dbrx", "smaug-bpe"), ((_words("{1,3}"),), False)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen", "stablelm2"), ((_words(""),), False)),
    "tekken": ((_cased_words("", ""),), True),
    "gpt-4o": ((_cased_words("{1,3}", f"{_ENDINGS}?"),), False),
}
"""For each name: the rules that split the text in turn, and whether a piece that is a token skips the merges."""

_PLAIN_TEXT = "def f(x):\n\treturn  x + 12345  # I'M naïve, 汉字 🙂\n\n"
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
_NO_MERGE = "ĀĀ ĀĀ"  # llama.cpp insists on one merge, and the halves of this one never arise
_STOP_KEYS = ("eos", "eot", "eom")


def add_vocabulary(writer: GGUFWriter, bundle: Bundle) -> None:
    """Write one token for each row of the embedding. It raises if llama.cpp would tokenize differently."""
    tokenizer = tokenizer_of(bundle)
    rows = bundle.model.vocab
    stock = tokenizer.stock if isinstance(tokenizer, HFTokenizer) else None
    rules = _rules(tokenizer)
    vocabulary = stock.get_vocab() if stock else rules["model"]["vocab"]
    named = {place: token for token, place in vocabulary.items()}
    _require_rows(bundle, stock, named)
    added = {place: token for place, token in stock.added_tokens_decoder.items() if place < rows} if stock else {}
    for token in added.values():
        if token.lstrip or token.rstrip or token.single_word:
            raise _refused(f"its token {token.content!r} depends on the text around it")
    tokens = [named.get(place, f"[PAD{place}]") for place in range(rows)]
    kinds = [TokenType.NORMAL if place in named else TokenType.UNUSED for place in range(rows)]
    for place, token in added.items():
        kinds[place] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    merges = [tuple(x.split(" ")) if isinstance(x, str) else tuple(x) for x in rules["model"]["merges"]]
    if not rules["model"].get("byte_fallback"):
        _add_byte_level(writer, _split_name(rules), merges)
    elif tokens[:256] == _BYTE_TOKENS and not merges and not _steps(rules):
        tokens[:256], kinds[:256] = byte_alphabet(), [TokenType.NORMAL] * 256
        _add_byte_level(writer, "gpt-2", [])
    else:
        kinds = [TokenType.BYTE if token in _BYTE_TOKENS else kind for token, kind in zip(tokens, kinds, strict=True)]
        _add_sentencepiece(writer, rules, tokens, kinds, merges)
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    _add_special_tokens(writer, bundle)
    template = stock and stock.chat_template
    if template:
        writer.add_chat_template(
            template if isinstance(template, str) else [{"name": k, "template": x} for k, x in template.items()]
        )


def _require_rows(bundle: Bundle, stock: Any, named: Mapping[int, str]) -> None:
    """A special token past the last row is left out if no text needs it, as is the image token of Gemma 3 1B."""
    tokenizer = tokenizer_of(bundle)
    rows = bundle.model.vocab
    added = stock.added_tokens_decoder if stock else {}
    template = str(stock.chat_template or "") if stock else ""
    around_text = {tokenizer.eos, *tokenizer.encode("", special=True)}
    for place in sorted(place for place in named if place >= rows):
        is_special = place in added and added[place].special
        if not is_special or place in around_text or named[place] in template:
            raise InputError(
                f"The tokenizer has {tokenizer.size:,} tokens, and the model only {rows:,}. "
                f"GGUF needs a row for {named[place]!r}."
            )


def require_same_ids(writer: GGUFWriter, bundle: Bundle) -> str | None:
    """Hold the tokenizer against what the file says, since its settings can override its rules.

    Returns a warning for the one difference that all SentencePiece models have in llama.cpp.
    """
    own = {key.removeprefix("tokenizer.ggml."): field.value for key, field in writer.kv_data[0].items()}
    tokenizer, theirs = tokenizer_of(bundle), _backend("The file", own, _stored_tokens(own))
    added = [token.content for token in theirs.get_added_tokens_decoder().values()]
    for text in (_PLAIN_TEXT, *(f"a{token}b {token} c" for token in added[:8] + added[-8:])):
        if tokenizer.encode(text) == theirs.encode(text).ids:
            continue
        if text == _PLAIN_TEXT or own["model"] != "llama" or not own["add_space_prefix"]:
            raise _refused(f"its settings give other ids than its tokenizer.json for {text!r}")
        return "Like SentencePiece, llama.cpp puts a space after each special token. This tokenizer does not."
    return None


def _refused(reason: str) -> InputError:
    return InputError(f"llama.cpp would tokenize differently from this tokenizer, so no GGUF is written: {reason}.")


def _rules(tokenizer: Tokenizer) -> dict[str, Any]:
    # The file comes first: transformers' class may drop a rule that the model was trained with, as for SmolLM2.
    files = {**(tokenizer.as_loaded if isinstance(tokenizer, HFTokenizer) else {}), **tokenizer.files}
    rules: dict[str, Any] = json.loads(files.get("tokenizer.json", '{"model": {"type": "class of its own"}}'))
    model = rules["model"]
    if model.get("type", "BPE") != "BPE" or "merges" not in model:
        raise _refused(f"its model is {model.get('type', 'unnamed')}, and not BPE")
    if odd := [name for name in ("dropout", "continuing_subword_prefix", "end_of_word_suffix") if model.get(name)]:
        raise _refused(f"it has a {odd[0]}")
    return rules


def _steps(rules: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The normalizers and pre-tokenizers in order, but for NFC, which leaves nearly all text as it is."""

    def flat(step: dict[str, Any] | None) -> list[dict[str, Any]]:
        if not step or step["type"] != "Sequence":
            return [step] if step else []
        return [own for inner in step.get("normalizers", step.get("pretokenizers", ())) for own in flat(inner)]

    return [step for step in flat(rules.get("normalizer")) + flat(rules.get("pre_tokenizer")) if step["type"] != "NFC"]


def _split_name(rules: Mapping[str, Any]) -> str:
    steps, splits = _steps(rules), []
    for step in steps:
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False} if step is steps[-1]:
                splits += [_GPT2] * step.get("use_regex", True)
            case {"type": "Digits", "individual_digits": True}:
                splits.append(_DIGITS)
            case {"type": "Split", "pattern": {"Regex": regex}} if (step["behavior"], step["invert"]) in _KEEPING:
                splits.append(regex)
            case _:
                raise _refused(f"it has the step {json.dumps(step)[:120]}")
    found = tuple(splits), bool(rules["model"].get("ignore_merges"))
    if not steps or steps[-1]["type"] != "ByteLevel" or found not in _SPLITS.values():
        raise _refused(f"llama.cpp has no name for its pre-tokenizer, {json.dumps(steps)[:200]}")
    return next(name for name, known in _SPLITS.items() if known == found)


_KEEPING = (("Isolated", False), ("Removed", True))


def _add_byte_level(writer: GGUFWriter, split: str, merges: list[tuple[str, ...]]) -> None:
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(split)
    writer.add_token_merges([" ".join(pair) for pair in merges] or [_NO_MERGE])


def _add_sentencepiece(
    writer: GGUFWriter,
    rules: Mapping[str, Any],
    tokens: list[str],
    kinds: list[TokenType],
    merges: list[tuple[str, ...]],
) -> None:
    """llama.cpp joins any two pieces that make a token, that with the highest score first."""
    spaces = prefix = False
    for step in _steps(rules):
        match step:
            case {"type": "Prepend", "prepend": "▁"}:
                prefix = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                spaces = True
            case {"type": "Split", "pattern": {"String": " "}, "invert": False} if spaces:
                pass  # Gemma's, which finds no space left to split at
            case {"type": "Metaspace", "replacement": "▁", "split": False}:
                spaces, prefix = True, prefix or step["prepend_scheme"] != "never"
            case _:
                raise _refused(f"it has the step {json.dumps(step)[:120]}")
    pieces, listed = {token for token, kind in zip(tokens, kinds, strict=True) if kind == TokenType.NORMAL}, set(merges)
    halves = ((token[:cut], token[cut:]) for token in pieces for cut in range(1, len(token)))
    if not spaces or kinds.count(TokenType.BYTE) < 256 or any(pieces.issuperset(x) and x not in listed for x in halves):
        raise _refused("it falls back to bytes, but its merges are not those of a SentencePiece model")
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    writer.add_add_space_prefix(prefix)


def _add_special_tokens(writer: GGUFWriter, bundle: Bundle) -> None:
    tokenizer = tokenizer_of(bundle)
    rows = bundle.model.vocab
    stock = tokenizer.stock if isinstance(tokenizer, HFTokenizer) else None
    prompt_start = tokenizer.encode("", special=True)
    if len(prompt_start) > 1:
        raise _refused(f"it puts the ids {prompt_start} before a text")
    stops = [token for token in stop_tokens(bundle) if token < rows]
    if not stops:
        raise _refused("it has no end token")
    if stock and len(stops) > len(_STOP_KEYS):  # llama.cpp stops at these whatever the file says
        stops = stops[:1] + [token for token in stops[1:] if stock.convert_ids_to_tokens(token) not in _KNOWN_STOPS]
    if len(stops) > len(_STOP_KEYS):
        raise InputError(f"The model stops at the ids {stops}, and GGUF holds three. Shorten its eos_token_id.")

    ids = {"bos": stops[0]}
    for key, name in _OTHER_KEYS.items():
        token = getattr(stock, f"{name}_token_id", None)
        if token is not None and token < rows:
            ids[key] = token
    if prompt_start:
        ids["bos"] = prompt_start[0]
    ids |= dict(zip(_STOP_KEYS, stops, strict=False))
    for key, token in ids.items():
        writer.add_uint32(f"tokenizer.ggml.{key}_token_id", token)
    writer.add_add_bos_token(bool(prompt_start))
    # Even for a tokenizer that appends one: it would end each prompt, and llama.cpp's programs abort on it.
    writer.add_add_eos_token(False)


_OTHER_KEYS = {"bos": "bos", "unknown": "unk", "padding": "pad"}
_KNOWN_STOPS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|end_of_text|>",
)


def special_ids(fields: Mapping[str, Any]) -> dict[str, Any]:
    """As a Hugging Face config has them."""
    stops = [fields[key] for name in _STOP_KEYS if (key := f"tokenizer.ggml.{name}_token_id") in fields]
    bos = fields.get("tokenizer.ggml.bos_token_id")
    return {"bos_token_id": bos, "eos_token_id": stops[0] if len(stops) == 1 else stops or None, "pad_token_id": None}


def read_vocabulary(file: Path, fields: Mapping[str, Any]) -> Tokenizer | None:
    from tokenizers import processors

    own = {key.removeprefix("tokenizer.ggml."): value for key, value in fields.items()}
    if not own.get("tokens"):
        return None
    tokens, config = _stored_tokens(own), dict[str, Any](tokenizer_class="PreTrainedTokenizerFast")
    if own.get("merges") == [_NO_MERGE]:
        if len(tokens) == 256 and not _chat_templates(fields):
            return ByteTokenizer()
        config = json.loads(ByteTokenizer().files["tokenizer_config.json"])
    backend = _backend(file, own, tokens)
    ids = {ours: own.get(f"{name}_token_id") for name, ours in (_OTHER_KEYS | {"eos": "eos"}).items()}
    config |= {f"{name}_token": tokens[x] for name, x in ids.items() if x is not None and x < len(tokens)}
    usual_bos = own["model"] == "llama" or _SPLITS.get(own.get("pre", ""), ((), False))[1]
    if own.get("add_bos_token", usual_bos):
        bos = {"id": "bos", "ids": [ids["bos"]], "tokens": [config["bos_token"]]}
        backend.post_processor = processors.TemplateProcessing(single=["bos", "$A"], special_tokens=[bos])
    templates = _chat_templates(fields)
    if templates.keys() == {"default"}:
        config["chat_template"] = templates["default"]
    elif templates:
        config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    with tempfile.TemporaryDirectory() as folder:
        files = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": json.dumps(config)}
        write_files(Path(folder), {name: text.encode() for name, text in files.items()})
        return tokenizer_in(Path(folder))


def _chat_templates(fields: Mapping[str, Any]) -> dict[str, str]:
    """Return the file's templates by transformers' names for them, such as default and tool_use."""
    keys = {"default": "tokenizer.chat_template"}
    keys |= {name: f"tokenizer.chat_template.{name}" for name in fields.get("tokenizer.chat_templates", ())}
    return {name: fields[key] for name, key in keys.items() if key in fields}


def _stored_tokens(own: Mapping[str, Any]) -> list[str]:
    """Without those that only stand for spare rows of the embedding."""
    tokens = list(own["tokens"])
    while re.fullmatch(r"\[PAD\d+]", tokens[-1]):
        tokens.pop()
    return _BYTE_TOKENS + tokens[256:] if own.get("merges") == [_NO_MERGE] else tokens


def _backend(file: Path | str, own: Mapping[str, Any], tokens: list[str]) -> Any:
    """What llama.cpp does with these fields, as a tokenizer of the `tokenizers` library."""
    from tokenizers import AddedToken

    backend = _without_added_tokens(file, own, tokens)
    for token, kind in zip(tokens, own.get("token_type", ()), strict=False):
        if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED):
            backend.add_tokens([AddedToken(token, special=kind != TokenType.USER_DEFINED, normalized=False)])
    decode_verbatim(backend, [token.content for token in backend.get_added_tokens_decoder().values()])
    return backend


def _without_added_tokens(file: Path | str, own: Mapping[str, Any], tokens: list[str]) -> Any:
    from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers
    from tokenizers import Tokenizer as Backend
    from transformers.tokenization_utils_base import generate_merges

    vocab = {token: place for place, token in enumerate(tokens)}
    if own.get("merges") == [_NO_MERGE]:
        return Backend.from_buffer(ByteTokenizer().files["tokenizer.json"])
    if own["model"] == "llama":
        merges = generate_merges(vocab, dict(zip(tokens, own["scores"], strict=False)))
        backend, prefix = Backend(models.BPE(vocab, merges, byte_fallback=True)), own.get("add_space_prefix", True)
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁")] * prefix + [normalizers.Replace(" ", "▁")])
        steps = [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            *[decoders.Strip(" ", 1)] * prefix,
        ]
        backend.decoder = decoders.Sequence(steps)
        return backend
    if own["model"] != "gpt2" or own.get("pre") not in _SPLITS:
        raise InputError(
            f"{file} has a {own['model']} tokenizer with the pre-tokenizer {own.get('pre')!r}, which functrain does "
            "not implement. Name the source model's with `tokenizer`."
        )
    splits, whole_pieces = _SPLITS[own["pre"]]
    backend = Backend(models.BPE(vocab, [tuple(x.split(" ")) for x in own["merges"]], ignore_merges=whole_pieces))
    first = [
        pre_tokenizers.Digits(True) if split == _DIGITS else pre_tokenizers.Split(Regex(split), "isolated")
        for split in splits
        if split != _GPT2
    ]
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=_GPT2 in splits)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*first, last]), decoders.ByteLevel()
    return backend
