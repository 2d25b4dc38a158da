"""Sends a table to another process as a copy.

torch's multiprocessing would put the rows in shared memory and copy the index, so that two processes gave one
row to different keys. Here the weight travels by value, and takes along the index of the same moment.
"""

import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor

from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.nn.embedding.hook import TableHook
from stepfuse.nn.embedding.store import Store

_CONTENTS = "_stepfuse_contents"


def _pickled_contents(store: Store) -> bytes:
    contents = store.__getstate__()
    del contents["settings"]  # an initializer may refer to other things that are being sent
    return pickle.dumps(contents)


def _send_parameter(param: torch.nn.Parameter) -> Any:
    table = TORCH.table(param)
    if not isinstance(table, TableHook) or (store := table.store()) is None:
        return reduce_tensor(param)
    store.sent = True
    return _receive_weight, (store.run(_pickled_contents, store),)


def _receive_weight(pickled: bytes) -> torch.Tensor:
    contents = pickle.loads(pickled)
    weight = contents.pop("weight")
    vars(weight)[_CONTENTS] = contents
    return weight


def _send_store(store: Store) -> Any:
    return object.__new__, (Store,), (store.weight, store.settings), None, None, _receive_store


def _receive_store(store: Store, sent: tuple[Any, Any]) -> None:
    weight, settings = sent
    store.__setstate__({**vars(weight).pop(_CONTENTS), "weight": weight, "settings": settings})
    store.sent = True


def register() -> None:
    """Takes over the sending of tables. All other parameters go on to torch."""
    ForkingPickler.register(torch.nn.Parameter, _send_parameter)
    ForkingPickler.register(Store, _send_store)
