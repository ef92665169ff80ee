"""What the other packages use, and users should not."""

from functrain.autodiff._derivatives import first_order_active, hvp_at, jacobian_at
from functrain.autodiff._kernel import Kernel
from functrain.autodiff._refusal import no_derivative, no_second_derivative
from functrain.autodiff._remat import lean_remat, reserve_gradients
