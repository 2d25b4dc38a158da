"""Process groups: torch's, with a world of one where there is no launcher."""

from __future__ import annotations  # a torch that was built without process groups has no `Store`

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


def _from_launcher(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    try:
        return int(text) if text else None
    except ValueError:
        raise ValueError(f"{variable}={text!r} is not a number. Unset it, or start with torchrun.") from None


def _reconciled(name: str, given: Any, least: int) -> int:
    """The argument or the launcher's value for it, or -1 if there is neither."""
    if isinstance(given, bool) or not isinstance(given, int):
        raise TypeError(f"{name}={given!r} is not an int. Give one, or -1 for the launcher's.")
    if given != -1 and given < least:
        raise ValueError(f"{name}={given} is out of range. Give {least} or more, or -1 for the launcher's.")
    launched = _from_launcher(name.upper())
    if launched is not None and given not in (-1, launched):
        raise ValueError(
            f"{name}={given} contradicts the launcher's {name.upper()}={launched}. Leave {name} out, or "
            "change the launcher's options."
        )
    return given if launched is None else launched


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    store: dist.Store | None = None,
    pg_options: Any = None,
    device_id: torch.device | int | None = None,
) -> None:
    """Starts torch's default process group: the launcher's world, or else a world of one.

    Args:
        backend: By default gloo for CPU tensors, and NCCL for CUDA tensors where there is a GPU.
        init_method: A URL at which ranks meet, in place of the launcher's variables.
        timeout: How long a rank waits for the others before it raises.
        world_size: The number of ranks. It must agree with the launcher's, if there is one.
        rank: This process's number, likewise.
        store: A key-value store in which ranks meet, in place of `init_method`.
        pg_options: The back end's own options.
        device_id: The GPU to bind this process to.

    Example:
        >>> init_process_group()
        >>> get_rank(), get_world_size()
        (0, 1)
        >>> destroy_process_group()
    """
    world_size, rank = _reconciled("world_size", world_size, 1), _reconciled("rank", rank, 0)
    if not (timeout is None or isinstance(timeout, timedelta)):
        raise TypeError(f"timeout={timeout!r} is not a duration. Give a datetime.timedelta.")
    names = [choice.rpartition(":")[2] for choice in str(backend).lower().split(",")]  # as in "cpu:gloo"
    if backend is not None and not all(map(dist.is_backend_available, names)):
        raise ValueError(f"backend={backend!r} is not available. Leave it out, or give 'gloo' or 'nccl'.")
    if init_method is not None and store is not None:
        raise ValueError(f"init_method={init_method!r} and store both say where ranks meet. Give one.")
    if init_method is None and store is None:
        if world_size in (-1, 1) and (world_size == -1 or "MASTER_PORT" not in os.environ):
            store = dist.HashStore()
        elif "MASTER_ADDR" not in os.environ:
            raise ValueError(
                f"world_size={world_size}, but with no launcher the world has 1 process. Start with "
                "torchrun, or give init_method or store."
            )
    if store is not None and world_size == -1:
        world_size = 1
    if world_size == 1 and rank == -1:
        rank = 0
    if 0 < world_size <= rank:
        raise ValueError(f"rank={rank} is out of range for world_size={world_size}. Count ranks from 0.")
    if backend is None:
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
    dist.init_process_group(
        backend, init_method, timeout, world_size, rank, store, pg_options=pg_options, device_id=device_id
    )


def _is_member(group: Any) -> bool:
    """Whether this process is in a group that has not been destroyed. None stands for the world."""
    if group is None:
        return True
    if group is dist.GroupMember.NON_GROUP_MEMBER:
        return False
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group={group!r} is not a process group. Give torch.distributed.new_group(ranks).")
    try:
        dist.get_backend(group)
    except ValueError:  # torch no longer lists it
        return False
    return True


def _is_started() -> bool:
    """Whether there are process groups. If not, this must be the only process."""
    if dist.is_initialized():
        return True
    if (launched := _from_launcher("WORLD_SIZE") or 1) > 1:
        raise RuntimeError(
            f"The launcher started {launched} processes, but they have no process group. "
            "Call init_process_group() first."
        )
    return False


def destroy_process_group(group: dist.ProcessGroup | None = None) -> None:
    """Ends a group, or by default all of them. If there is none to end, it does nothing.

    Example:
        >>> destroy_process_group()
    """
    if _is_member(group) and dist.is_initialized():
        dist.destroy_process_group(group)


def get_rank(group: dist.ProcessGroup | None = None) -> int:
    """This process's number in the group (by default the world), or -1 if it is outside it.

    No process is in a group that has been destroyed.

    Example:
        >>> get_rank()
        0
    """
    if not _is_member(group):
        return -1
    return dist.get_rank(group) if _is_started() else 0


def get_world_size(group: dist.ProcessGroup | None = None) -> int:
    """The number of processes in the group (by default the world), or -1 if this one is outside it.

    No process is in a group that has been destroyed.

    Example:
        >>> get_world_size()
        1
    """
    if not _is_member(group):
        return -1
    return dist.get_world_size(group) if _is_started() else 1
