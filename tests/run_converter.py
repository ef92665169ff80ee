"""Runs llama.cpp's converter on several folders, each to FOLDER.gguf in F16. It needs a process to itself, since it
brings a newer `gguf` package."""

import importlib
import json
import sys
from pathlib import Path

source, *folders = map(Path, sys.argv[1:])
sys.path.insert(0, str(source))
converter = importlib.import_module("convert_hf_to_gguf")

# It knows only the published tokenizers, and a newer transformers would rename settings that it reads.
converter.TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
for family in ("Gemma2", "Glm4", "Glm4Moe"):
    getattr(converter, f"{family}Model").set_vocab = converter.TextModel.set_vocab
converter.Gemma4Model.set_vocab = converter.TextModel.set_vocab
converter.LlamaModel.set_vocab = converter.TextModel.set_vocab
converter.ModelBase.load_hparams = staticmethod(
    lambda folder, *_, **__: json.loads((folder / "config.json").read_text())
)
converter.ModelBase.register("Gemma4ForCausalLM")(converter.Gemma4Model)  # It expects the class with towers.

for folder in folders:
    sys.argv = ["convert", str(folder), "--outtype", "f16", "--outfile", f"{folder}.gguf", "--no-lazy"]
    converter.main()
