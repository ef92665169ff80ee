"""This package measures the curvature of any objective: eigenpairs, the trace and the spectral density.

It needs only products with vectors. This example uses f(x) = x1^2 + 3 x2^2, whose Hessian has the eigenvalues 2 and 6.

>>> bowl = lambda x, batch, key: (x[0] ** 2 + 3 * x[1] ** 2, 1)
>>> H = hessian(bowl, torch.ones(2), batch={})
>>> H(torch.ones(2)), top(H, 2).values.round(decimals=3), trace(H).value
(tensor([2., 6.]), tensor([6., 2.]), tensor(8.))
>>> top(H.preconditioned(torch.tensor([0.5, 6.0]))).values.round(decimals=3)
tensor([4.])
"""

from functrain.curvature._operators import Operator, gauss_newton, hessian, of_view
from functrain.curvature._spectrum import Density, Eigenpairs, Estimate, density, top, trace

__all__ = [
    "Density",
    "Eigenpairs",
    "Estimate",
    "Operator",
    "density",
    "gauss_newton",
    "hessian",
    "of_view",
    "top",
    "trace",
]
