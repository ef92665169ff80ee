"""One-shot sparsity and quantization of the matrices inside the blocks."""

from functrain.compression._compress import Compressed, compress, usual_group_size

__all__ = ["Compressed", "compress", "usual_group_size"]
