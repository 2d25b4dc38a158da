"""torch's streams: the current one, for the Triton back end, and one beside it for offloaded buckets."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from stepfuse.backends.work import Location
from stepfuse.bridge.tensors import private
from stepfuse.ir.dtypes import dtype_name
from stepfuse.runtime.adapter import CopyStream


def capturing() -> bool:
    """Whether the current stream is being recorded into a CUDA graph. Asking never starts CUDA."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class TorchQueue:
    """Implements `backends.work.Queue`, and is the context in which its device is current.

    On the CPU, for Triton's interpreter, there is no stream.
    """

    def __init__(self, device: str) -> None:
        self.device, self.stream, self.capturing = device, 0, False
        self._switch: torch.cuda.device | None = None

    def __enter__(self) -> TorchQueue:
        if self.device != "cpu":
            current = torch.cuda.current_device()
            index = int(self.device.partition(":")[2] or current)
            if index != current:
                self._switch = torch.cuda.device(index)
                self._switch.__enter__()
            self.stream, self.capturing = private.raw_stream(index), torch.cuda.is_current_stream_capturing()
        return self

    def __exit__(self, *error: object) -> None:
        if self._switch is not None:
            self._switch.__exit__(*error)

    def locate(self, array: torch.Tensor) -> Location:
        # Behind a lazily negated view lies the other sign. Without a dtype, it is read through a copy.
        dtype = "" if array.is_neg() else dtype_name(array.dtype)
        return Location(array.data_ptr(), dtype, str(array.device))

    def upload(self, target: torch.Tensor, words: np.ndarray) -> None:
        # The host may be steps ahead of the device, so each copy has staging memory of its own. torch's pool
        # of pinned memory hands a block out again only after the copy from it has run.
        staging = torch.empty(len(words), dtype=torch.int64, device="cpu", pin_memory=self.device != "cpu")
        staging.numpy()[:] = words
        target.copy_(staging, non_blocking=True)


def integers(values: np.ndarray, device: str) -> torch.Tensor:
    """An int64 copy on a GPU. `torch.tensor` would wait for the device, and cannot be captured."""
    with TorchQueue(device) as queue:
        words = values.astype(np.int64).reshape(-1)
        target = torch.empty(len(words), dtype=torch.int64, device=device)
        if queue.capturing:
            from stepfuse.backends.triton.launch import send

            send(queue, target, words)
        else:
            queue.upload(target, words)
    return target.reshape(values.shape)


class CudaCopyStream(CopyStream):
    """Copies between a GPU and pinned host memory, beside the device's other work."""

    def __init__(self, device: str) -> None:
        self._device = torch.device(device)
        self._stream = torch.cuda.Stream(self._device)

    def host_array(self, count: int, dtype: str) -> torch.Tensor:
        return torch.empty(count, dtype=getattr(torch, dtype), device="cpu", pin_memory=True)

    def send(self, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> torch.cuda.Event:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        return self._stream.record_event()

    def wait(self, ticket: torch.cuda.Event) -> None:
        ticket.synchronize()

    def finish(self) -> None:
        torch.cuda.current_stream(self._device).wait_stream(self._stream)
