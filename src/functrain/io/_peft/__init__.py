"""LoRA adapters are written to the files of PEFT, and read from them."""

from functrain.io._peft.write import adapter_obstacle as adapter_obstacle
from functrain.io._peft.write import save_adapter as save_adapter
