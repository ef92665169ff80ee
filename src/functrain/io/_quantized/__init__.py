"""Quantized model folders are written as compressed-tensors. They are read in that format, and in four others."""

from functrain.io._quantized.scales import SCALES_FILE as SCALES_FILE
from functrain.io._quantized.write import Packed as Packed
from functrain.io._quantized.write import unpackable as unpackable
