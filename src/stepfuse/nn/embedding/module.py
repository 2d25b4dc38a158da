"""Makes a store behave as a torch module: conversion, checkpoints, and refusal of what would corrupt it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar, cast

import torch
from torch.nn.parallel import DistributedDataParallel

from stepfuse.nn.embedding import sharing, snapshot, torch_steps
from stepfuse.nn.embedding.change import Change
from stepfuse.nn.embedding.hook import TableHook
from stepfuse.nn.embedding.store import Store

Method = TypeVar("Method", bound=Callable[..., Any])


def locked(method: Method) -> Method:
    """Runs a table's method inside its store's `run`."""

    @functools.wraps(method)
    def wrapper(table: TableModule, *arguments: Any, **keywords: Any) -> Any:
        def call() -> Any:
            if table.weight is not table._store.weight:
                raise RuntimeError(
                    "The table's weight was replaced, so its rows no longer match their keys. Change rows "
                    "with put() or load_state_dict(), share the whole module to tie weights, and keep it out "
                    "of FSDP."
                )
            return method(table, *arguments, **keywords)

        return table._store.run(call)

    return cast(Method, wrapper)


class TableModule(torch.nn.Module):
    """A module whose one parameter, `weight`, holds the rows of a store."""

    weight: torch.nn.Parameter
    _store: Store
    _saved_names: ClassVar[tuple[str, ...]] = snapshot.NAMES

    def _connect(self, hook: TableHook) -> None:
        """Makes the table known to optimizers and to multiprocessing."""
        self._store.hook = hook
        self._store.adopt(self._store.weight)
        torch_steps.watch()
        sharing.register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._store.hook is None:  # a shallow copy has it already
            self._connect(self._new_hook())

    def _new_hook(self) -> TableHook:
        return TableHook(self._store)

    def _refuse_ddp(self) -> None:
        wrapper = DistributedDataParallel._get_active_ddp_module()
        if wrapper is not None and any(p is self.weight for p in wrapper._module_parameters):
            raise RuntimeError(
                f"This {type(self).__name__} is inside DistributedDataParallel, which would mix up rows: a "
                "slot holds a different key on each rank. Use a ShardedEmbedding or a frozen table, and call "
                "ShardedEmbedding.exclude_from_ddp(model) before wrapping."
            )

    @locked
    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        sharing.refuse_shared_memory(fn, self.weight)
        try:
            super()._apply(fn, recurse)
            self._store.adopt(self.weight)
        except BaseException:  # the weight may have been converted already
            self._store.adopt(self.weight)
            raise
        return self

    def _saved(self, store: Store, keep_vars: bool) -> dict[str, Any]:
        # A view of the weight would go on changing, and its slots would pass to keys that the copy lacks.
        return {"weight": self.weight if keep_vars else self.weight.detach().clone(), **snapshot.take(store)}

    def _checked(self, saved: Mapping[str, Any]) -> snapshot.Snapshot:
        return snapshot.check(saved, self._store)

    @locked
    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        saved = self._saved(self._store, keep_vars)
        destination.update({prefix + name: value for name, value in saved.items()})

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
        if error := self._load(given, bool(local_metadata.get("assign_to_params_buffers"))):
            error_msgs.append(f"{prefix}weight: {error}")

    @locked
    def _load(self, saved: Mapping[str, Any], assign: bool) -> str | None:
        """Loads a checkpoint, or says what is wrong with it."""
        try:
            checked = self._checked(saved)
        except ValueError as error:
            return str(error)
        change, weight = Change(), self.weight
        if assign:
            weight = torch.nn.Parameter(checked.weight.detach()[:0], weight.requires_grad)
            change.put(self._parameters, "weight", weight)
        checked.install(change, self._store, weight)
        self._store.commit(change)
        return None
