"""safetensors files that are written atomically, and checked in full before anything is believed.

A file is written in a draft: a hidden folder, because safetensors makes a temporary file of its own beside
the one that it writes. Its writer holds a lock in it, which the system releases however the writer ends.
"""

import contextlib
import hashlib
import json
import os
import platform
import re
import secrets
import shutil
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import torch

# Release 0.1.0's drafts are plain files, and name no machine.
_DRAFT_NAME = re.compile(r"\.(?:(?P<machine>[0-9a-f]{8})-)?[0-9a-f]{16}\.partial")
_PATIENCE = 3600  # seconds without a write, after which a draft counts as abandoned if its lock cannot tell
FORMAT = "2"
_READABLE = ("1", FORMAT)
Tensors = dict[str, torch.Tensor]


def _machine() -> str:
    return f"{zlib.crc32(platform.node().encode()):08x}"


def _try_lock(file: BinaryIO) -> bool:
    """Locks a file until it is closed. It fails if another has the lock, or the file system has none."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (ImportError, OSError):
        return False
    return True


def _is_abandoned(draft: Path, local: bool, others_have_finished: bool) -> bool:
    # Some shared file systems keep each machine's locks to itself, so only a local lock is believed.
    if local and (draft / "locked").exists():
        with (draft / "lock").open("r+b") as lock:
            return _try_lock(lock)
    written = max(path.stat().st_mtime for path in (draft, *draft.glob("*")))
    return others_have_finished or time.time() - written > _PATIENCE


def remove_abandoned(directory: Path, others_have_finished: bool = False) -> None:
    """Removes the drafts that nobody is writing. One that may not be read or removed stays."""
    for path in directory.glob(".*.partial"):
        name = _DRAFT_NAME.fullmatch(path.name)
        with contextlib.suppress(OSError):
            if name and _is_abandoned(path, name["machine"] == _machine(), others_have_finished):
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()


@contextlib.contextmanager
def draft_in(directory: Path) -> Iterator[Path]:
    """A path at which to write a file, before renaming it into the directory."""
    remove_abandoned(directory)
    folder = directory / f".{_machine()}-{secrets.token_hex(8)}.partial"
    try:
        folder.mkdir()
        with (folder / "lock").open("wb") as lock:
            if _try_lock(lock):
                (folder / "locked").touch()  # until now, a free lock did not mean a dead writer
            yield folder / "file"
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _checksum(tensors: Tensors, metadata: dict[str, str]) -> str:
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
    tensors: Tensors,
    facts: dict[str, str],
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
    with draft_in(target.parent) as draft:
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
    found, version = metadata.get("kind"), metadata.get("stepfuse_format")
    if found != kind:
        raise ValueError(f"{path} is damaged, or is not a {kind}: its kind is {found!r}. {remedy}")
    if version not in _READABLE:
        raise ValueError(
            f"{path} has stepfuse_format {version!r}, and this release reads {_READABLE}. Unless the file is "
            "damaged, upgrade stepfuse."
        )
    if metadata.get("sha256") != _checksum(tensors, {k: v for k, v in metadata.items() if k != "sha256"}):
        raise ValueError(f"{path} is damaged: its contents do not match their checksum. {remedy}")
    return tensors, metadata
