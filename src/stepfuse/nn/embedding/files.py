"""safetensors files that are written atomically, and checked in full before anything is believed."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from stepfuse.nn.embedding import drafts

FORMAT = "2"
_READABLE = ("1", FORMAT)
Tensors = dict[str, torch.Tensor]


def _checksum(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> str:
    layout = {name: (str(tensor.dtype), list(tensor.shape)) for name, tensor in tensors.items()}
    digest = hashlib.sha256(json.dumps([metadata, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write(
    path: str | os.PathLike[str],
    kind: str,
    tensors: Mapping[str, torch.Tensor],
    facts: Mapping[str, str],
    written: Callable[[str], None] = lambda checksum: None,
) -> str:
    """Writes a file so that readers see the old one or all of the new one, and returns its checksum.

    If the new file has taken its place, `written` is called with the checksum, perhaps twice, even on Ctrl-C.
    """
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    target = Path(path)
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {target}: there is no directory {target.parent}. Create it.")
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    metadata = {"kind": kind, "stepfuse_format": FORMAT, **facts}
    checksum = _checksum(plain, metadata)
    with drafts.draft_in(target.parent) as draft:
        draft.touch(exist_ok=False)
        mode = draft.stat().st_mode
        try:
            save_file(plain, draft, {**metadata, "sha256": checksum})
        except SafetensorError as error:
            raise OSError(f"Cannot write {target}: {error}. Any earlier file is unchanged.") from None
        draft.chmod(mode)  # safetensors may ignore the umask, and make a file that only its owner can read
        _flush(draft)
        try:
            os.replace(draft, target)
            written(checksum)
        except BaseException:
            if not draft.exists() and draft.parent.exists():
                written(checksum)
            raise
    if os.name == "posix":
        _flush(target.parent)
    return checksum


def read(path: str | os.PathLike[str], kind: str) -> tuple[Tensors, dict[str, str]]:
    """A file's tensors and facts, among them its checksum as `sha256`. Damage is a ValueError."""
    from safetensors import SafetensorError, safe_open

    Path(path).open("rb").close()  # for Python's own errors about paths
    remedy = "Nothing was loaded. Use another copy, or write it again."
    try:
        with safe_open(path, "pt") as file:
            metadata, names = dict(file.metadata() or {}), file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
    except (SafetensorError, RuntimeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or is not a safetensors file ({error}). {remedy}") from None
    if metadata.get("kind") != kind:
        raise ValueError(
            f"{path} is damaged, or is not a {kind}: its kind is {metadata.get('kind')!r}. {remedy}"
        )
    if metadata.get("stepfuse_format") not in _READABLE:
        raise ValueError(
            f"{path} has stepfuse_format {metadata.get('stepfuse_format')!r}, and this release reads "
            f"{_READABLE}. Unless the file is damaged, upgrade stepfuse."
        )
    if metadata.get("sha256") != _checksum(tensors, {k: v for k, v in metadata.items() if k != "sha256"}):
        raise ValueError(f"{path} is damaged: its contents do not match their checksum. {remedy}")
    return tensors, metadata
