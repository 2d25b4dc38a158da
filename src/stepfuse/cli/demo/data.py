"""Text as bytes, and batches drawn from it."""

from __future__ import annotations

import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from stepfuse.cli.arguments import UsageError
from stepfuse.cli.demo.model import CONTEXT

Batch = tuple[Tensor, Tensor]  # bytes, and the byte after each

# Far more than a demo reads, and a bound on memory whatever file is named.
_MOST_BYTES = 64 << 20


def _standard_library() -> bytes:
    folder = Path(sysconfig.get_path("stdlib"))
    content = b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))
    if not content:
        raise UsageError(f"This Python has no source files in {folder}. Name a file with --text.")
    return content


def _file(path: str) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(_MOST_BYTES)
    except OSError as error:
        raise UsageError(f"--text {path!r} cannot be read: {error.strerror}. Name a text file.") from None
    if not content:
        raise UsageError(f"--text {path!r} is empty. Name a file with some text in it.")
    return content


def load_text(path: str | os.PathLike[str] | None = None) -> Tensor:
    """A file's first 64 MiB, or the source of Python's standard library, as a uint8 tensor."""
    content = _standard_library() if path is None else _file(os.fspath(path))
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def batches(text: Tensor, batch_size: int = 6, context: int = CONTEXT, seed: int = 0) -> Iterator[Batch]:
    """Endless random windows of the text. Its end joins its start, so any length will do."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        starts = torch.randint(len(text), (batch_size, 1), generator=generator)
        windows = text[(starts + torch.arange(context + 1)) % len(text)].long()
        yield windows[:, :-1], windows[:, 1:]
