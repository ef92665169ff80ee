"""Number formats: symmetric fake quantization with static ranges, and a straight-through gradient.

A quantized model is a decoder whose `linear` is a `Format`, with each quantizer's step as a frozen leaf of the params.
"""

from functrain.quant._format import FORMATS, Format, dithered, format_of, rounded, step_names, unquantized

__all__ = ["FORMATS", "Format", "dithered", "format_of", "rounded", "step_names", "unquantized"]
