"""torch's current stream, as the Triton back end uses it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np
import torch

from stepfuse.backends.work import Location, Queue
from stepfuse.ir.dtypes import dtype_name


def capturing() -> bool:
    """Whether the current stream is being recorded into a CUDA graph. Asking never starts CUDA."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class TorchQueue:
    """Implements `backends.work.Queue`. On the CPU, for Triton's interpreter, there is no stream."""

    def __init__(self, device: str, stream: torch.cuda.Stream | None) -> None:
        self._stream = stream
        self.device = device
        self.stream = 0 if stream is None else stream.cuda_stream
        self.capturing = stream is not None and capturing()

    def locate(self, array: torch.Tensor) -> Location:
        # Behind a lazily negated view lies the other sign. Without a dtype, it is read through a copy.
        dtype = "" if array.is_neg() else dtype_name(array.dtype)
        return Location(array.data_ptr(), dtype, str(array.device))

    def upload(self, target: torch.Tensor, words: np.ndarray) -> None:
        # The host may be steps ahead of the device, so each copy has staging memory of its own. torch's pool
        # of pinned memory hands a block out again only after the copy from it has run.
        staging = torch.empty(
            len(words), dtype=torch.int64, device="cpu", pin_memory=self._stream is not None
        )
        staging.numpy()[:] = words
        target.copy_(staging, non_blocking=True)


@contextlib.contextmanager
def current(device: str) -> Iterator[Queue]:
    """Makes the device current, and gives its current stream."""
    if device == "cpu":
        yield TorchQueue(device, None)
        return
    with torch.cuda.device(device):
        yield TorchQueue(device, torch.cuda.current_stream())


def integers(values: np.ndarray, device: str) -> torch.Tensor:
    """An int64 copy on a GPU. `torch.tensor` would wait for the device, and cannot be captured."""
    with current(device) as queue:
        words = values.astype(np.int64).reshape(-1)
        target = torch.empty(len(words), dtype=torch.int64, device=device)
        if queue.capturing:
            from stepfuse.backends.triton.launch import send

            send(queue, target, words)
        else:
            queue.upload(target, words)
    return target.reshape(values.shape)
