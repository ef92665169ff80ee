"""A tokenizer is written as GGUF metadata. It is refused if llama.cpp would give other ids than it does."""

import json
from collections.abc import Mapping
from typing import Any, TypeAlias

from gguf import GGUFWriter, TokenType

from functrain.errors import InputError
from functrain.io._gguf.read_vocabulary import backend_of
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
from functrain.models._bundle import Bundle, stop_tokens, tokenizer_of
from functrain.text._byte_level import byte_alphabet
from functrain.text._tokenizer import HFTokenizer, Tokenizer
from functrain.text._tokenizer_files import RULES

_Rules: TypeAlias = Mapping[str, Any]
"""This is the content of `tokenizer.json`."""
_Merges: TypeAlias = list[tuple[str, ...]]

_PLAIN_TEXT = "def f(x):\n\treturn  x + 12345  # I'M naïve, 汉字 🙂\n\n"

# With either of these pairs of `behavior` and `invert`, a Split step makes a piece of each match.
_SPLITS_INTO_MATCHES = (("Isolated", False), ("Removed", True))

# llama.cpp stops at these tokens whatever the file says.
_KNOWN_STOPS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|return|>",
    "<|call|>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
)
# llama.cpp prints no control token, and its server must see these to find Gemma 4's thoughts and tool calls.
_GEMMA4_PRINTED = (
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>", '<|"|>'),
)


def add_vocabulary(writer: GGUFWriter, bundle: Bundle) -> None:
    """Write one token for each row of the embedding. It raises if llama.cpp would tokenize differently."""
    tokenizer = tokenizer_of(bundle)
    rules = _rules(tokenizer)
    tokens, kinds = _tokens_and_kinds(tokenizer, rules, bundle.model.vocab)
    # `tokenizer.json` has a merge as a pair, or in its older form as one string with a space.
    merges = [tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in rules["model"]["merges"]]

    if not rules["model"].get("byte_fallback"):
        _add_byte_level(writer, _pre_tokenizer_name(rules, tokens, kinds, merges), merges)
    elif tokens[:256] == BYTE_TOKENS and not merges and not _steps(rules):  # This is the `bytes` tokenizer.
        tokens[:256] = byte_alphabet()
        kinds[:256] = [TokenType.NORMAL] * 256
        _add_byte_level(writer, "gpt-2", [])
    else:
        kinds = [TokenType.BYTE if token in BYTE_TOKENS else kind for token, kind in zip(tokens, kinds, strict=True)]
        _add_sentencepiece(writer, rules, tokens, kinds, merges)
    if writer.arch == "gemma4":
        kinds = [
            TokenType.USER_DEFINED if token in _GEMMA4_PRINTED else kind
            for token, kind in zip(tokens, kinds, strict=True)
        ]
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    _add_special_tokens(writer, bundle)
    add_chat_templates(writer, tokenizer)


def require_same_ids(writer: GGUFWriter, bundle: Bundle) -> str | None:
    """Check that the GGUF file's tokenizer gives the same ids as the bundle's, on some sample texts.

    The two can differ, since a tokenizer's settings can override the rules in its `tokenizer.json`.

    It returns a warning for a difference that all models of the kind have in llama.cpp, and raises for others.
    """
    tokenizer = tokenizer_of(bundle)
    settings = {key.removeprefix(PREFIX): field.value for key, field in writer.kv_data[0].items()}
    from_file = backend_of("The file", settings)
    added = [token.content for token in from_file.get_added_tokens_decoder().values()]
    with_added_tokens = [f"a{token}b {token} c" for token in added[:8] + added[-8:]]
    for text in (_PLAIN_TEXT, *with_added_tokens):
        if tokenizer.encode(text) == from_file.encode(text).ids:
            continue
        if text != _PLAIN_TEXT and settings["model"] == "llama" and settings["add_space_prefix"]:
            return "Like SentencePiece, llama.cpp puts a space after each special token. This tokenizer does not."
        raise _refused(f"its settings give other ids than its tokenizer.json for {text!r}")
    if settings["model"] == "gemma4" and not settings["add_bos_token"]:
        return "llama.cpp starts each of Gemma 4's texts with BOS. This tokenizer does so only in a chat."
    return None


def _refused(reason: str) -> InputError:
    return InputError(f"llama.cpp would tokenize differently from this tokenizer, so no GGUF is written: {reason}.")


def _stock_of(tokenizer: Tokenizer) -> Any:
    """Return transformers' tokenizer, or None if this is another kind."""
    return tokenizer.stock if isinstance(tokenizer, HFTokenizer) else None


def _rules(tokenizer: Tokenizer) -> _Rules:
    # The file comes first: transformers' class may drop a rule that the model was trained with, as for SmolLM2.
    content = tokenizer.files.get(RULES)
    if content is None and isinstance(tokenizer, HFTokenizer):
        content = tokenizer.as_loaded.get(RULES)
    if content is None:
        raise _refused("its model is a class of its own, and not BPE")
    rules: _Rules = json.loads(content)
    model = rules["model"]
    if model.get("type", "BPE") != "BPE" or "merges" not in model:
        raise _refused(f"its model is {model.get('type', 'unnamed')}, and not BPE")
    for name in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(name):
            raise _refused(f"it has a {name}")
    return rules


def _tokens_and_kinds(tokenizer: Tokenizer, rules: _Rules, rows: int) -> tuple[list[str], list[TokenType]]:
    """Return the token of each of the embedding's `rows`, and its kind. A spare row gets a placeholder."""
    stock = _stock_of(tokenizer)
    vocabulary = stock.get_vocab() if stock else rules["model"]["vocab"]
    token_of = {token_id: token for token, token_id in vocabulary.items()}
    _require_rows(tokenizer, token_of, rows)

    tokens = [token_of.get(token_id, f"[PAD{token_id}]") for token_id in range(rows)]
    kinds = [TokenType.NORMAL if token_id in token_of else TokenType.UNUSED for token_id in range(rows)]
    added = stock.added_tokens_decoder if stock else {}
    for token_id, token in added.items():
        if token_id >= rows:
            continue
        if token.lstrip or token.rstrip or token.single_word:
            raise _refused(f"its token {token.content!r} depends on the text around it")
        kinds[token_id] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    return tokens, kinds


def _require_rows(tokenizer: Tokenizer, token_of: Mapping[int, str], rows: int) -> None:
    """Raise if the tokenizer has a token that the embedding has no row for.

    A special token that no text needs is exempt, such as the image token of Gemma 3 1B. It is left out of the file.
    """
    stock = _stock_of(tokenizer)
    added = stock.added_tokens_decoder if stock else {}
    template = str(stock.chat_template or "") if stock else ""
    around_text = {tokenizer.eos, *tokenizer.encode("", special=True)}
    ids_without_row = sorted(token_id for token_id in token_of if token_id >= rows)
    for token_id in ids_without_row:
        is_special = token_id in added and added[token_id].special
        if not is_special or token_id in around_text or token_of[token_id] in template:
            raise InputError(
                f"The tokenizer has {tokenizer.size:,} tokens, and the model only {rows:,}. "
                f"GGUF needs a row for {token_of[token_id]!r}."
            )


def _steps(rules: _Rules) -> list[dict[str, Any]]:
    """Return the normalizers and pre-tokenizers in order, but for NFC, which leaves nearly all text as it is."""
    steps = _flattened(rules.get("normalizer")) + _flattened(rules.get("pre_tokenizer"))
    return [step for step in steps if step["type"] != "NFC"]


def _flattened(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    if not step:
        return []
    if step["type"] != "Sequence":
        return [step]
    children = step.get("normalizers", step.get("pretokenizers", ()))
    return [inner for child in children for inner in _flattened(child)]


def _pre_tokenizer_name(rules: _Rules, tokens: list[str], kinds: list[TokenType], merges: _Merges) -> str:
    """Return llama.cpp's name for the way in which a byte-level tokenizer splits text."""
    steps = _steps(rules)
    splits = []
    for step in steps:
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False} if step is steps[-1]:
                if step.get("use_regex", True):
                    splits.append(GPT2_SPLIT)
            case {"type": "Digits", "individual_digits": True}:
                splits.append(DIGIT_SPLIT)
            case {"type": "Split", "pattern": {"Regex": regex}} if _splits_into_matches(step):
                splits.append(regex)
            case _:
                raise _refused(f"it has the step {json.dumps(step)[:120]}")
    wanted = PreTokenizer(tuple(splits), bool(rules["model"].get("ignore_merges")))
    names = [name for name, pre_tokenizer in PRE_TOKENIZERS.items() if pre_tokenizer == wanted]
    alike = [name for name, pre_tokenizer in PRE_TOKENIZERS.items() if pre_tokenizer.splits == wanted.splits]
    if alike and not names and _merges_reach_all(tokens, kinds, merges):
        names = alike
    if not names or steps[-1]["type"] != "ByteLevel":
        raise _refused(f"llama.cpp has no name for its pre-tokenizer, {json.dumps(steps)[:200]}")
    return names[0]


def _merges_reach_all(tokens: list[str], kinds: list[TokenType], merges: _Merges) -> bool:
    """Tell whether the merges turn each token's text into that token. Ignoring them for it then changes nothing."""
    from tokenizers import models

    bpe = models.BPE({token: token_id for token_id, token in enumerate(tokens)}, merges)  # type: ignore[arg-type]
    pieces = (token for token, kind in zip(tokens, kinds, strict=True) if kind == TokenType.NORMAL)
    return all(len(bpe.tokenize(piece)) == 1 for piece in pieces)


def _splits_into_matches(step: Mapping[str, Any]) -> bool:
    return (step["behavior"], step["invert"]) in _SPLITS_INTO_MATCHES


def _add_byte_level(writer: GGUFWriter, pre_tokenizer: str, merges: _Merges) -> None:
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_merges([" ".join(pair) for pair in merges] or [NO_MERGE])


def _add_sentencepiece(
    writer: GGUFWriter, rules: _Rules, tokens: list[str], kinds: list[TokenType], merges: _Merges
) -> None:
    """Write a SentencePiece tokenizer, with scores that reproduce the order of its merges.

    llama.cpp joins any two pieces that make a token, and takes the token with the highest score first. For Gemma
    4 it follows the merges themselves.
    """
    replaces_spaces = False
    adds_space = False
    for step in _steps(rules):
        match step:
            case {"type": "Prepend", "prepend": "▁"}:
                adds_space = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                replaces_spaces = True
            case {"type": "Split", "pattern": {"String": " "}, "invert": False} if replaces_spaces:
                pass  # Gemma has this step, which finds no space left to split at.
            case {"type": "Metaspace", "replacement": "▁", "split": False}:
                replaces_spaces = True
                adds_space = adds_space or step["prepend_scheme"] != "never"
            case _:
                raise _refused(f"it has the step {json.dumps(step)[:120]}")
    pieces = {token for token, kind in zip(tokens, kinds, strict=True) if kind == TokenType.NORMAL}
    is_sentencepiece = replaces_spaces and kinds.count(TokenType.BYTE) >= 256
    if writer.arch == "gemma4" and is_sentencepiece and merges and not adds_space and _merges_within_lines(pieces):
        writer.add_tokenizer_model("gemma4")
        writer.add_token_merges([" ".join(pair) for pair in merges])
        writer.add_add_space_prefix(False)
        return
    if not is_sentencepiece or _lacks_a_merge(pieces, set(merges)):
        raise _refused("it falls back to bytes, but its merges are not those of a SentencePiece model")

    first_ranks: dict[str, int] = {}
    for rank, pair in enumerate(merges):
        first_ranks.setdefault("".join(pair), rank)
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([-float(first_ranks.get(token, len(merges))) for token in tokens])
    writer.add_add_space_prefix(adds_space)


def _merges_within_lines(pieces: set[str]) -> bool:
    """llama.cpp's tokenizer for Gemma 4 first splits the text at line ends, and the merges at spaces."""
    return not any(" " in piece or ("\n" in piece and piece.strip("\n")) for piece in pieces)


def _lacks_a_merge(pieces: set[str], merges: set[tuple[str, ...]]) -> bool:
    """Tell whether two pieces make a third, though no merge joins them."""
    for piece in pieces:
        for cut in range(1, len(piece)):
            halves = (piece[:cut], piece[cut:])
            if pieces.issuperset(halves) and halves not in merges:
                return True
    return False


def _add_special_tokens(writer: GGUFWriter, bundle: Bundle) -> None:
    tokenizer = tokenizer_of(bundle)
    prompt_start = tokenizer.encode("", special=True)
    if len(prompt_start) > 1:
        raise _refused(f"it puts the ids {prompt_start} before a text")
    stops = stops_to_write(bundle)

    ids = {"bos": stops[0]}
    for key, name in OTHER_SPECIAL_KEYS.items():
        token_id = getattr(_stock_of(tokenizer), f"{name}_token_id", None)
        if token_id is not None and token_id < bundle.model.vocab:
            ids[key] = token_id
    if prompt_start:
        ids["bos"] = prompt_start[0]
    ids |= dict(zip(STOP_KEYS, stops, strict=False))
    for key, token_id in ids.items():
        writer.add_uint32(f"{PREFIX}{key}_token_id", token_id)
    writer.add_add_bos_token(bool(prompt_start))
    # This holds even for a tokenizer that appends EOS. It would end each prompt, and llama.cpp's programs abort on it.
    writer.add_add_eos_token(False)


def stops_to_write(bundle: Bundle) -> list[int]:
    stock = _stock_of(tokenizer_of(bundle))
    stops = [token_id for token_id in stop_tokens(bundle) if token_id < bundle.model.vocab]
    if not stops:
        raise _refused("it has no end token")
    if stock and len(stops) > len(STOP_KEYS):
        unknown = [token_id for token_id in stops[1:] if stock.convert_ids_to_tokens(token_id) not in _KNOWN_STOPS]
        stops = [stops[0], *unknown]
    if len(stops) > len(STOP_KEYS):
        raise InputError(f"The model stops at the ids {stops}, and GGUF holds three. Shorten its eos_token_id.")
    return stops


def add_chat_templates(writer: GGUFWriter, tokenizer: Tokenizer) -> None:
    templates = getattr(_stock_of(tokenizer), "chat_template", None)
    if not templates:
        return
    if isinstance(templates, str):
        writer.add_chat_template(templates)
    else:
        writer.add_chat_template([{"name": name, "template": text} for name, text in templates.items()])
