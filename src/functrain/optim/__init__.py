"""An optimizer is a chain of pure transforms.

In the formulas, x is a parameter, g is its gradient, t counts the updates from 1, and Delta is what is added to x.

>>> optimizer = chain(clip_by_norm(1.0), sgdm(0.5, beta=0.0))
>>> params, grads = {"w": torch.zeros(2)}, {"w": torch.tensor([30.0, 40.0])}
>>> updates, state = optimizer.update(grads, optimizer.init(params), params, step=torch.tensor(1), key=None)
>>> updates
{'w': tensor([-0.3000, -0.4000])}
"""

from functrain.optim._adafactor import adafactor
from functrain.optim._averaging import average, schedule_free_adamw
from functrain.optim._moments import heavy_ball, momentum, nesterov, scale_by_adam
from functrain.optim._muon import muon, orthogonalize
from functrain.optim._optimizers import adam, adamw, lion, sgd, sgdm
from functrain.optim._partition import block_matrices, partition
from functrain.optim._purity import require_pure
from functrain.optim._random_scale import random_scale, record_update
from functrain.optim._scaling import add_decay, clip_by_norm, every_leaf, matrices, scale_by_lr
from functrain.optim._soap import soap
from functrain.optim._transform import Transform, chain

__all__ = [
    "Transform",
    "adafactor",
    "adam",
    "adamw",
    "add_decay",
    "average",
    "block_matrices",
    "chain",
    "clip_by_norm",
    "every_leaf",
    "heavy_ball",
    "lion",
    "matrices",
    "momentum",
    "muon",
    "nesterov",
    "orthogonalize",
    "partition",
    "random_scale",
    "record_update",
    "require_pure",
    "scale_by_adam",
    "scale_by_lr",
    "schedule_free_adamw",
    "sgd",
    "sgdm",
    "soap",
]
