"""A probe measures something inside the step, from a view of the step's gradient and parameters."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

from functrain import tree
from functrain.errors import InputError
from functrain.losses import Objective
from functrain.random import Key
from functrain.train._batch_loss import BatchLoss
from functrain.train._state import Metrics
from functrain.tree import Tree


@dataclass(frozen=True, repr=False)
class View:
    """A view shows step t after its gradient and before its update. Every tree in it leaves out the frozen leaves."""

    step: Tensor
    params: Tree
    grads: Tree
    """The gradient is masked, but not clipped."""
    clip_factor: Tensor
    loss: Tensor
    weight: Tensor
    opt: Tree
    """This is the optimizer's state, as step t - 1 left it."""
    due: bool
    """A probe should measure only if this is true. Otherwise it just keeps its state up to date."""
    _loss: BatchLoss = field(repr=False)

    def __repr__(self) -> str:
        return f"View(step={self.step!r}, loss={self.loss!r}, {len(tree.leaves(self.params))} leaves)"

    @property
    def objective(self) -> Objective:
        """This is the objective as a function of the trainable parameters alone."""
        return self._loss.call

    @property
    def batch(self) -> Tree:
        """This is the step's batch."""
        return self._loss.batch

    @property
    def key(self) -> Key:
        """This is the key that the objective had. For draws of your own, fold a name into it."""
        return self._loss.key

    def loss_at(self, params: Tree) -> Tensor:
        """Return the mean loss of this batch, with the same dropout, at other parameters."""
        return self._loss.means(params)[0]

    def means_of(self, objective: Objective) -> tuple[Tensor, Metrics]:
        """Return the mean loss and metrics of another objective, on this batch and at these parameters."""
        return replace(self._loss, objective=objective).means(self.params)

    def grad_at(self, params: Tree) -> Tree:
        """Return the masked gradient of this batch's mean loss, at other parameters."""
        return self._loss.gradient(params).grads

    def masked(self, like_params: Tree) -> Tree:
        """Return a copy of a tree, with zeros where the masks have them."""
        return self._loss.mask(tree.map(Tensor.clone, like_params))

    def unmasked_grads(self) -> Tree:
        """Return the gradient of all weights, the masked ones too. It costs another backward pass."""
        return replace(self._loss, mask=lambda grads: grads).gradient(self.params).grads

    def hvp(self, vector: Tree) -> Tree:
        """Return the Hessian of this batch's mean loss, over the live weights, times `vector`."""
        return self._loss.hvp(self.params, vector, self.weight)

    def grads_by_piece(self, rows: int) -> Iterator[tuple[Tree, Tensor]]:
        """Cut the batch into pieces of `rows` rows, and yield the mean gradient and the weight of each."""
        for batch, key in self._loss.pieces(range(self._loss.rows()), rows):
            piece_loss = replace(self._loss, batch=batch, key=key, split_over_ranks=False)
            gradient = piece_loss.gradient(self.params)
            yield gradient.grads, gradient.weight


@dataclass(frozen=True)
class Probe:
    """A probe is a pair of functions that measure training. It changes no state but its own.

    They are `init(params) -> state` and `update(state, view) -> (state, metrics)`.
    """

    init: Callable[[Tree], Tree]
    update: Callable[[Tree, View], tuple[Tree, Metrics]]
    interval: int = 1
    """The loop makes the probe due at the steps that are multiples of this."""
    leafwise: bool = False
    """Set this if the probe reports no metrics and treats each leaf independently of the others.

    The donated step can then run the probe one leaf at a time.
    """

    def every(self, interval: int) -> "Probe":
        """Return the same probe, due at the multiples of `interval`."""
        if interval < 1:
            raise InputError(f"A probe's interval must be at least 1, not {interval}.")
        return replace(self, interval=interval)


def observed(probe: Probe, state: Tree, view: View) -> tuple[Tree, Metrics]:
    """Call `probe.update`, and raise a clear error if its result has another form."""
    result = probe.update(state, view)
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise InputError(
            "A probe's update must return (state, metrics), and a function under `probes.probe` the metrics alone. "
            'The metrics are a dict by name, as in {"norm": value}.'
        )
    return result
