"""What the other packages use, and users should not."""

from functrain.models._adapters import LoRA, MaskedLoRA, TokenRows
from functrain.models._config import fresh_sizes
from functrain.models._device import sent
from functrain.models._experts import apart, probabilities, stacked_dims, tokens_of
from functrain.models._export import HFModel, hf_sized_config, padded_masks, rescaled, sliced, to_hf, widest_config
from functrain.models._kernels import matmul, matmul_into, matmul_kernel
from functrain.models._layers import frequencies
from functrain.models._module import Wrapped
from functrain.models._overlay import ByMatrix, Overlay, Overlays, Stack, matching, patterns_of, require_fitting
from functrain.models._weights import hf_tensor, leaves_from_hf, stored_by_leaf, stored_tensors, tied_as_stored
from functrain.models.families import hf_config, is_implemented
from functrain.models.families._family import Stored
from functrain.models.families.connectome import MODEL_TYPE
from functrain.models.families.gemma3 import text_config, text_weights
