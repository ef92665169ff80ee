"""One-shot sparsity and quantization of the matrices inside the blocks."""

from functrain.compression._compress import METHODS, Compressed, compress, usual_group_size

__all__ = ["METHODS", "Compressed", "compress", "usual_group_size"]
