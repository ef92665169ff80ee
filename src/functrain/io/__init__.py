"""Model folders, tokenizers and checkpoints. Nothing here unpickles arbitrary objects.

>>> base = load("tiny-llama")
>>> _ = save("model", base)
>>> same_tokens(load("model").tokenizer, load_tokenizer("bytes"))
True
>>> state = ft.make_step(ft.losses.next_token(base.model), ft.optim.adamw(1e-3)).init(base.params)
>>> _ = save_checkpoint("checkpoint", state, {"row": 7}, bundle=base)
>>> load_checkpoint("checkpoint").cursor
{'row': 7}
"""

from functrain.io._checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from functrain.io._connectome import save_connectome
from functrain.io._gguf.like.borrow import gguf_like
from functrain.io._hub import commit_of
from functrain.io._load import load, weight_bytes
from functrain.io._load_tokenizer import load_tokenizer
from functrain.io._modelopt import load_modelopt, save_modelopt
from functrain.io._peft import adapter_obstacle, save_adapter
from functrain.io._push import check_push, push
from functrain.io._save import save
from functrain.io._storable import check_save
from functrain.models._bundle import Bundle, chat_prompt, stop_tokens, tokenizer_of
from functrain.text._tokenizer import Tokenizer, same_tokens

__all__ = [
    "Bundle",
    "Checkpoint",
    "Tokenizer",
    "adapter_obstacle",
    "chat_prompt",
    "check_push",
    "check_save",
    "commit_of",
    "gguf_like",
    "load",
    "load_checkpoint",
    "load_modelopt",
    "load_tokenizer",
    "push",
    "same_tokens",
    "save",
    "save_adapter",
    "save_checkpoint",
    "save_connectome",
    "save_modelopt",
    "stop_tokens",
    "tokenizer_of",
    "weight_bytes",
]
