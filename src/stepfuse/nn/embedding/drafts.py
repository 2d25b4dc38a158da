"""Hidden folders in which files are written, and the removal of those that a killed process left behind.

A draft is a folder because safetensors makes a temporary file of its own beside the one that it writes. Its
writer holds a lock in it, which the system releases however the writer ends.
"""

from __future__ import annotations

import contextlib
import platform
import re
import secrets
import shutil
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

# Release 0.1.0's drafts are plain files, and name no machine.
_NAME = re.compile(r"\.(?:(?P<machine>[0-9a-f]{8})-)?[0-9a-f]{16}\.partial")
_PATIENCE = 3600  # seconds without a write, after which a draft counts as abandoned if its lock cannot tell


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
        name = _NAME.fullmatch(path.name)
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
