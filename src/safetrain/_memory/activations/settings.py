"""Everything besides its arguments that decides what a torch call computes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.backends import cuda, cudnn, mkldnn

# People turn these for a few calls, as a gradient penalty needs for attention.
# Each kernel saves different tensors.
_SWITCHES: tuple[tuple[Callable[[], object], Callable[..., None]], ...] = (
    (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    (cuda.math_sdp_enabled, cuda.enable_math_sdp),
    (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
    (partial(getattr, cudnn, "enabled"), partial(setattr, cudnn, "enabled")),
    (partial(getattr, mkldnn, "enabled"), partial(setattr, mkldnn, "enabled")),
)


@dataclass(slots=True)
class Settings:
    switches: tuple[object, ...]
    autocast: Mapping[str, torch.dtype | None]
    random: Mapping[torch.device, Tensor]

    @classmethod
    def now(cls, devices: Collection[torch.device]) -> Settings:
        autocast = {
            kind: torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
            for kind in {device.type for device in devices}
            if torch.amp.is_autocast_available(kind)
        }
        random = {device: _random_state(_source(device)) for device in devices}
        return cls(tuple(read() for read, _ in _SWITCHES), autocast, random)

    def forget_unused(self) -> None:
        """After the call: let go of the generators that it didn't draw from."""
        self.random = {
            device: state
            for device, state in self.random.items()
            if not torch.equal(state, _random_state(_source(device)))
        }

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as restore:
            for (read, write), then in zip(_SWITCHES, self.switches, strict=True):
                if read() != then:
                    restore.callback(write, read())
                    write(then)
            for kind, dtype in self.autocast.items():
                if dtype is not None or torch.is_autocast_enabled(kind):
                    restore.enter_context(torch.autocast(kind, dtype, dtype is not None, cache_enabled=False))
            for device, state in self.random.items():
                source = _source(device)
                restore.callback(_set_random_state, source, _random_state(source))
                _set_random_state(source, state)
            yield


def _source(device: torch.device) -> torch.device | None:
    """The device if it has a generator of its own, or None for the CPU's."""
    return device if hasattr(getattr(torch, device.type, None), "get_rng_state") else None


def _random_state(source: torch.device | None) -> Tensor:
    return torch.get_rng_state() if source is None else getattr(torch, source.type).get_rng_state(source)


def _set_random_state(source: torch.device | None, state: Tensor) -> None:
    if source is None:
        torch.set_rng_state(state)
    else:
        getattr(torch, source.type).set_rng_state(state, source)
