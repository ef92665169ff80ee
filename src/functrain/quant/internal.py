"""What the other packages use, and users should not."""

from functrain.quant._blocks import TYPES, BlockType, require_type, types_for
from functrain.quant._folding import folded, has_own_grid, on_grid, replaced_methods, rounded_in, weight_quantizers
from functrain.quant._format import SERVER_FORMATS, stack_named, with_overlays
from functrain.quant._quantizer import codes, in_bfloat16, in_groups, nearest, of_inputs, of_weights
