"""Each NPU's generator."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from ._devices import Device, device_count, index_of

__all__ = [
    "get_rng_state",
    "get_rng_state_all",
    "initial_seed",
    "manual_seed",
    "manual_seed_all",
    "seed",
    "seed_all",
    "set_rng_state",
    "set_rng_state_all",
]


def generator(device: Device = None) -> Any:
    """Return an NPU's default generator."""
    return torch.ops.mc2emu.default_generator(index_of(device))


def manual_seed(seed: int) -> None:
    generator().manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    for index in None, *range(device_count()):
        generator(index).manual_seed(seed)


def seed() -> None:
    generator().seed()


def seed_all() -> None:
    manual_seed_all(generator().seed())


def initial_seed() -> int:
    return int(generator().initial_seed())


def get_rng_state(device: Device = None) -> Any:
    return generator(device).get_state()


def set_rng_state(new_state: Any, device: Device = None) -> None:
    generator(device).set_state(new_state.cpu())


def get_rng_state_all() -> list[Any]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: Iterable[Any]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
