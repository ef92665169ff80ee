"""What the other packages use, and users should not."""

from functrain.io._bundle import STORED_TYPES, fold, unlearnt_tokens
from functrain.io._card import rewrite_card, with_run
from functrain.io._chat import Encoded, has_answer
from functrain.io._checkpoint import MANIFEST, Place, Whole, described, newest_whole, saved_places, stored_state
from functrain.io._described import stacks_from_json, stacks_to_json
from functrain.io._files import (
    flush,
    is_taken,
    read_json,
    recover,
    replacing,
    replacing_file,
    require_format,
    strict,
    taken,
    write_files,
    write_json,
    write_text,
)
from functrain.io._gguf.architecture import allows_widths_by_layer
from functrain.io._gguf.shape import quantizers_of, shaped, warn_of_lost_zeros
from functrain.io._gguf.write import FLOAT_TYPES, Entry, entries, header_bytes, usual_dtype
from functrain.io._hub import RUN_GGUF
from functrain.io._quantized import Packed
from functrain.io._save import save_module
from functrain.io._sharing import LICENCES
from functrain.io._templates import ALPACA, ALPACA_WITH_INPUT, remembered_prompt
from functrain.io._tensors import write_tensors
from functrain.io._tokenizer import chat_of, tokenizer_difference
