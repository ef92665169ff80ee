"""Model folders, tokenizers and checkpoints. Nothing here unpickles arbitrary objects."""

from functrain.io._bundle import Bundle
from functrain.io._checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from functrain.io._load import load
from functrain.io._save import save
from functrain.io._tokenizer import Tokenizer, load_tokenizer

__all__ = ["Bundle", "Checkpoint", "Tokenizer", "load", "load_checkpoint", "load_tokenizer", "save", "save_checkpoint"]
