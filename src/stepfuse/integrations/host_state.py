"""Keeps offloaded state on the host when a trainer moves an optimizer's state to its device."""

from __future__ import annotations

from collections import OrderedDict, UserDict
from typing import Any

import torch

from stepfuse.runtime import disk


class HostState(dict[str, Any]):
    """One parameter's state under `offload`.

    When it resumes, Lightning assigns each entry a copy on the GPU, which offloading is there to spare.
    """

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            held = self.get(name)
            if value.is_meta:  # it has no values to bring back
                value = value if held is None else held
            elif held is not None and disk.holds(held.data_ptr()) and held.shape == value.shape:
                value = held.copy_(value)
                disk.release(held.data_ptr())
            else:
                value = value.cpu()
        super().__setitem__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # files hold plain data


class SavedHostState(UserDict[Any, Any]):
    """All the state in a `state_dict()` under `offload`.

    `accelerator.prepare` copies the tensors in its dicts to the GPU, and leaves other mappings alone.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())  # which `weights_only=True` can read
