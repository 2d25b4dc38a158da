"""Runs a measurement in a new process, where nothing is compiled yet and peak memory is its own."""

import multiprocessing
import os
import resource
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch

from stepfuse.cli.bench.settings import Settings

T = TypeVar("T")
_TIME_LIMIT_SECONDS = 600


class Failure(RuntimeError):
    """The process raised, crashed or ran out of time."""


def _serve(pipe: Connection, function: Callable[..., Any], settings: Settings, *arguments: Any) -> None:
    os.dup2(2, 1)  # what a peer prints must not land among the results
    torch.set_num_threads(settings.threads or torch.get_num_threads())
    try:
        pipe.send((function(settings, *arguments), None))
    except Exception as error:  # a peer may raise anything
        first_line = str(error).strip().partition("\n")[0]
        pipe.send((None, f"{type(error).__name__}: {first_line}"))


def in_new_process(function: Callable[..., T], settings: Settings, *arguments: Any) -> T:
    """`function(settings, *arguments)`, in a process that has imported torch and done nothing else."""
    context = multiprocessing.get_context("forkserver")
    # torch's optimizers import `_dynamo` on first use, which takes longer than anything measured here.
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(sender, function, settings, *arguments))
    process.start()
    sender.close()
    try:
        if not receiver.poll(_TIME_LIMIT_SECONDS):
            raise Failure(f"no result after {_TIME_LIMIT_SECONDS} s")
        result, fault = receiver.recv()
        process.join(10)
    except EOFError:
        process.join()
        raise Failure(f"its process ended with code {process.exitcode}") from None
    finally:
        receiver.close()
        process.kill()
        process.join()
    if fault is not None:
        raise Failure(fault)
    return result


def peak_bytes(settings: Settings) -> int:
    """The most memory that this process has held on the device."""
    if settings.on_gpu:
        return torch.cuda.max_memory_allocated(settings.device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
