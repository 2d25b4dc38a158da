"""Makes FSDP gather its weights again after a swap. It keeps its copies after a forward with no backward."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from stepfuse.bridge.tensors import private_sharded, shards


def is_sharded(param: torch.Tensor) -> bool:
    """Whether FSDP may hold a gathered copy of this parameter."""
    return shards.is_distributed(param) or private_sharded.is_managed_by_fsdp1(param)


class GatheredCopies:
    """FSDP's modules round one optimizer's parameters.

    A parameter does not know its module. But only a forward pass leaves copies, so a hook meets the model in
    its next one, and is then removed.
    """

    def __init__(self) -> None:
        self._modules: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._met: set[int] = set()  # the ids of those modules' parameters
        self._awaited: set[int] = set()
        self._unhook: weakref.finalize[Any, Any] | None = None
        self._is_stale = False

    def watch(self, params: Iterable[torch.Tensor]) -> None:
        """Waits for the model of those parameters that are sharded."""
        if "torch.distributed.fsdp" not in sys.modules:
            return
        self._awaited = set(map(id, filter(is_sharded, params))) - self._met
        if self._awaited and self._unhook is None:
            meet = weakref.WeakMethod(self._meet)
            handle = register_module_forward_pre_hook(lambda module, _: meet()(module))  # type: ignore[misc]
            self._unhook = weakref.finalize(self, handle.remove)

    def _meet(self, model: torch.nn.Module) -> None:
        if torch.compiler.is_compiling() or model in self._modules:
            return
        self._modules.update(model.modules())
        if self._is_stale:
            _reshard(model.modules())
        self._met.update(map(id, model.parameters()))
        if self._awaited <= self._met and self._unhook is not None:
            self._unhook()
            self._unhook = None

    def drop(self, params: Iterable[torch.Tensor]) -> None:
        """Call it before the parameters are given other values."""
        self.watch(params)
        self._is_stale = True
        _reshard(self._modules)


def _reshard(modules: Iterable[torch.nn.Module]) -> None:
    for module in modules:
        fsdp = sys.modules["torch.distributed.fsdp"]
        if isinstance(module, fsdp.FSDPModule):
            module.reshard()
        elif isinstance(module, fsdp.FullyShardedDataParallel):
            private_sharded.reshard_fsdp1(module)
