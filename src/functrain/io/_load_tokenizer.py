"""A tokenizer is found by the name of its model."""

from pathlib import Path

from functrain.errors import InputError
from functrain.io._gguf.read import GGUFFile
from functrain.io._hub import find_folder, gguf_file, refuse_several
from functrain.models import SIZES
from functrain.text._tokenizer import ByteTokenizer, HFTokenizer, Tokenizer, tokenizer_in


def load_tokenizer(name: str | Path) -> Tokenizer:
    """Load the tokenizer of `name`: a Hub model, a model or run folder, a GGUF file, a built-in size, or `bytes`."""
    if name == "bytes":
        return ByteTokenizer()
    if name in SIZES and not Path(name).is_dir():
        reads_bytes = SIZES[str(name)].get("vocab_size") == ByteTokenizer.size
        return ByteTokenizer() if reads_bytes else load_tokenizer("openai-community/gpt2")
    file = gguf_file(name)
    tokenizer = GGUFFile(file).tokenizer() if file else None
    if tokenizer:
        return tokenizer
    folder = find_folder(name, "tokenizer", ["bytes"])
    refuse_several(folder)
    tokenizer = tokenizer_in(folder)
    if tokenizer is None and (folder / "model").is_dir():
        tokenizer = tokenizer_in(folder / "model")
    if tokenizer is None:
        raise InputError(f"{name} holds no tokenizer files.")
    if isinstance(tokenizer, HFTokenizer):
        # The tokenizer may be saved with a model of another type. `AutoTokenizer` would then follow the files and not
        # this tokenizer's class, so the files must hold the rules as they were loaded.
        tokenizer.files = {**tokenizer.files, **tokenizer.as_loaded}
    return tokenizer
