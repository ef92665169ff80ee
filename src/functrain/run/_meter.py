"""Tokens a second, model FLOPs utilization and energy."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import torch

from functrain import models, parallel
from functrain.models import Model
from functrain.optim import block_matrices
from functrain.tree import Params

log = logging.getLogger("functrain")

PEAK_BFLOAT16 = {"A40": 149.7e12, "A100": 312e12, "H100 PCIe": 756e12, "H100": 989e12, "H200": 989e12}
"""These are dense FLOP/s, by words of the device's name. Any H100 but the PCIe one is taken for the SXM."""

_RAPL = Path("/sys/class/powercap")


class Meter:
    """A meter gives `fit` the columns `tokens_per_second`, `mfu` and, where it can be known, the energy so far.

    MFU = (6 P + 12 L d T) x tokens a second / peak, for P weights in matmuls, L layers, width d and length T. The peak
    is `peak_flops`, a known GPU's, or that of a matmul timed now, for each rank. Energy comes from NVML or RAPL as
    `energy_joules`, or else from `watts` as `estimated_energy_joules`.
    """

    def __init__(
        self,
        model: Model,
        params: Params,
        length: int,
        *,
        peak_flops: float | None = None,
        watts: float | None = None,
    ) -> None:
        embedding = params["embed.weight"]
        attention = 12 * len(model.blocks) * embedding.shape[1] * length
        self.flops_per_token = 6 * _active_weights(model, params) + attention
        self._device = embedding.device
        self._dtype = getattr(model, "dtype", None) or embedding.dtype
        self._peak_flops = peak_flops

        counter = _nvml(self._device) if self._device.type == "cuda" else _rapl()
        if not all(parallel.from_each(counter is not None)):
            counter = None
        self.energy_name: str | None = None
        if counter:
            self.energy_name = "energy_joules"
        elif watts:
            self.energy_name = "estimated_energy_joules"
        self._joules = counter or (lambda: (watts or 0) * time.monotonic())
        self._last = 0.0
        # A GPU's counter is its rank's alone, and any other figure is that of a whole node.
        self._counts = parallel.local_rank() == 0 or bool(counter and self._device.type == "cuda")

    @cached_property
    def peak_flops(self) -> float:
        on_tensor_cores = self._device.type == "cuda" and self._dtype == torch.bfloat16
        known = known_peak(torch.cuda.get_device_name(self._device)) if on_tensor_cores else None
        return sum(parallel.from_each(self._peak_flops or known or _timed_peak(self._device, self._dtype)))

    def start(self) -> None:
        assert self.peak_flops  # timed now, and not in the middle of the first reading
        self._last = self._joules()

    def rates(self, tokens: float, seconds: float) -> dict[str, float]:
        return {"tokens_per_second": tokens / seconds, "mfu": self.flops_per_token * tokens / seconds / self.peak_flops}

    def energy(self) -> float:
        """Return the joules since the last call, or since `start`."""
        before = self._last
        self._last = self._joules()
        return sum(parallel.from_each(self._last - before if self._counts else 0.0))


def _active_weights(model: Model, params: Params) -> int:
    """Count the weights that multiply each token: those of the head and the blocks, without the idle experts."""
    count = params["embed.weight"].numel()
    count += sum(leaf.numel() for name, leaf in params.items() if block_matrices(name, leaf))
    for name in model.in_blocks:
        branch = model.branch_of(name)
        if branch and branch.router:
            idle_share = 1 - model.experts_chosen / model.expert_count(params, branch)
            count -= round(idle_share * params[f"{name}.weight"].numel())
    return count


def known_peak(device_name: str) -> float | None:
    """Return the bfloat16 FLOP/s of an A40, A100, H100 or H200. `device_name` is torch's. Any other gives None."""
    words = set(device_name.upper().replace("-", " ").replace("_", " ").split())
    return next((peak for name, peak in PEAK_BFLOAT16.items() if words >= set(name.upper().split())), None)


def _timed_peak(device: torch.device, dtype: torch.dtype) -> float:
    size = 8192 if device.type == "cuda" else 768
    x = torch.ones(size, size, device=device, dtype=dtype)
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        models.linear({"x.weight": x}, "x", x)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def _nvml(device: torch.device) -> Callable[[], float] | None:
    if find_spec("pynvml") is None:
        log.info("To log the GPU's energy: pip install nvidia-ml-py")
    with suppress(Exception):  # no package, no driver, or a GPU with no counter
        import pynvml

        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
        pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)
        return lambda: float(pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)) / 1e3
    return None


def _rapl() -> Callable[[], float] | None:
    """Sum the processor packages' counters, which wrap around. Other zones are parts of these, or the whole machine."""
    try:
        zones = [zone for zone in _RAPL.glob("intel-rapl:*") if (zone / "name").read_text().startswith("package")]
        ranges = {zone: int((zone / "max_energy_range_uj").read_text()) for zone in zones}
        last = {zone: int((zone / "energy_uj").read_text()) for zone in zones}
    except OSError:
        return None
    total = 0

    def joules() -> float:
        nonlocal total
        for zone in zones:
            now = int((zone / "energy_uj").read_text())
            total += (now - last[zone]) % ranges[zone]
            last[zone] = now
        return total / 1e6

    return joules if zones else None
