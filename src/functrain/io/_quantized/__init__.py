"""Quantized folders are written as compressed-tensors. They are read as that, and as GPTQ, AWQ, FP8 and MXFP4."""

from functrain.io._quantized.scales import SCALES_FILE as SCALES_FILE
from functrain.io._quantized.write import Packed as Packed
from functrain.io._quantized.write import unpackable as unpackable
