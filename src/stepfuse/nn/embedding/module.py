"""Makes a store behave as a torch module: conversion, checkpoints, and refusal of what would corrupt it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch.nn.parallel import DistributedDataParallel

from stepfuse.nn.embedding import snapshot
from stepfuse.nn.embedding.store import Store


class TableModule(torch.nn.Module):
    """A module whose one parameter, `weight`, holds the rows of a store."""

    weight: torch.nn.Parameter
    _store: Store
    _saved_names: ClassVar[tuple[str, ...]] = snapshot.NAMES

    @contextlib.contextmanager
    def _open(self) -> Iterator[Store]:
        if self.weight is not self._store.weight:
            raise RuntimeError(
                "The table's weight was replaced, so its rows no longer match their keys. Change rows with "
                "put() or load_state_dict(), share the whole module to tie weights, and keep it out of FSDP."
            )
        with self._store.open() as store:
            yield store

    def _refuse_ddp(self) -> None:
        wrapper = DistributedDataParallel._get_active_ddp_module()
        if wrapper is not None and any(p is self.weight for p in wrapper._module_parameters):
            raise RuntimeError(
                f"This {type(self).__name__} is inside DistributedDataParallel, which would mix up rows: a "
                "slot holds a different key on each rank. Use a ShardedEmbedding or a frozen table, and call "
                "ShardedEmbedding.exclude_from_ddp(model) before wrapping."
            )

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        with self._open() as store:
            super()._apply(fn, recurse)
            store.adopt(self.weight)
        return self

    def _saved(self, store: Store, keep_vars: bool) -> dict[str, Any]:
        # A view of the weight would go on changing, and its slots would pass to keys that the copy lacks.
        return {"weight": self.weight if keep_vars else self.weight.detach().clone(), **snapshot.take(store)}

    def _checked(self, saved: Mapping[str, Any]) -> snapshot.Snapshot:
        return snapshot.check(saved, self.weight.shape[1])

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        with self._open() as store:
            destination.update(
                {prefix + name: value for name, value in self._saved(store, keep_vars).items()}
            )

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        given = {name.removeprefix(prefix): v for name, v in state_dict.items() if name.startswith(prefix)}
        known = (*self._saved_names, *self._modules)
        unexpected_keys.extend(prefix + name for name in given if name.split(".")[0] not in known)
        if not all(name in given for name in self._saved_names):
            # Rows without their keys mean nothing, so all of it loads or none.
            missing_keys.extend(prefix + name for name in self._saved_names)
            return
        with self._open() as store:
            try:
                checked = self._checked(given)
            except ValueError as error:
                error_msgs.append(f"{prefix}weight: {error}")
                return
            if local_metadata.get("assign_to_params_buffers"):
                self.weight = torch.nn.Parameter(checked.weight.detach()[:0], self.weight.requires_grad)
            checked.install(store, self.weight)
