"""All differentiation goes through this package: gradients, Hessian-vector products and rematerialization.

>>> cube, x = remat(lambda x: (x**3).sum()), torch.tensor([1.0, 2.0])
>>> value_and_grad(lambda x: (cube(x), ()), x)
(tensor(9.), (), tensor([ 3., 12.]))
>>> hvp(cube, x, torch.ones(2))
tensor([ 6., 12.])
"""

from functrain._runtime.derivative_order import transforms_active
from functrain.autodiff._derivatives import hvp, value_and_grad
from functrain.autodiff._remat import remat

__all__ = ["hvp", "remat", "transforms_active", "value_and_grad"]
