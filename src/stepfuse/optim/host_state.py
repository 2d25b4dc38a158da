"""Keeps offloaded state on the host when a trainer moves an optimizer's state to its device."""

from __future__ import annotations

from typing import Any

import torch


class HostState(dict[str, Any]):
    """One parameter's state under `offload="cpu"`.

    When it resumes, Lightning assigns each entry a copy on the GPU, which offloading is there to spare.
    """

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            # A meta tensor has no values to bring back.
            value = self.get(name, value) if value.is_meta else value.cpu()
        super().__setitem__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # files hold plain data
