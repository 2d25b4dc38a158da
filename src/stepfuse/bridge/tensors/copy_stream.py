"""Moves offloaded buckets between a GPU and pinned host memory, on a stream of their own."""

from __future__ import annotations

from collections.abc import Sequence

import torch


class CudaCopyStream:
    """Implements `runtime.adapter.CopyStream`."""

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
