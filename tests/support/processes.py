"""Runs a test function on several real processes, joined by gloo on loopback.

    def total(value):                      # a module-level function; every rank runs it
        tensor = torch.tensor(value)
        torch.distributed.all_reduce(tensor)
        return tensor.item()

    assert processes.run(3, total, 2.0) == [6.0, 6.0, 6.0]

`run` keeps each world alive between calls, so the function must leave the default group as it found it.
A test that kills a rank, or makes its own default group, uses `with Ranks(...) as ranks:`.
Ranks treat warnings as the calling test does, which is as errors.
Arguments and results travel by pickle. Ranks are forked from a server that has already imported torch.
"""

import atexit
import contextlib
import datetime
import importlib.util
import multiprocessing
import multiprocessing.connection
import os
import pickle
import sys
import tempfile
import time
import traceback
import warnings
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["pytest", "torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp", "stepfuse.optim"]
)
_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
_worlds = {}


class Outcome(NamedTuple):
    """What one rank came to: a value, a traceback, or its death."""

    value: Any = None
    error: str | None = None
    died: bool = False


def _load(name, path):
    """Imports a test module, which pytest gave a name that only its own process knows."""
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
        while "." in name:  # pickle imports the parents too
            name = name.rpartition(".")[0]
            sys.modules.setdefault(name, type(sys)(name))


def _serve(pipe, rank, size, store, collective_timeout):
    for name in _LAUNCHER_VARIABLES:
        os.environ.pop(name, None)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if store is not None:
        limit = datetime.timedelta(seconds=collective_timeout)
        dist.init_process_group("gloo", f"file://{store}", limit, size, rank)
    with contextlib.suppress(EOFError):
        while True:
            name, path, filters, call = pipe.recv()
            try:
                _load(name, path)
                function, args, kwargs = pickle.loads(call)
                torch.manual_seed(0)
                with warnings.catch_warnings():
                    warnings.filters[:] = pickle.loads(filters)
                    answer = pickle.dumps(Outcome(function(*args, **kwargs)))
            except BaseException:
                answer = pickle.dumps(Outcome(error=traceback.format_exc()))
            pipe.send_bytes(answer)


class Ranks:
    """A world of processes.

    Args:
        group: Start the default process group. Without it, a rank finds its number in
            `int(multiprocessing.current_process().name)`.
        timeout: Seconds that one call may take. Then every rank is ended.
        collective_timeout: Seconds after which a collective raises.
    """

    def __init__(self, size, group=True, timeout=180, collective_timeout=120):
        self.timeout = timeout
        self._folder = tempfile.TemporaryDirectory()
        store = os.path.join(self._folder.name, "store") if group else None
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = _CONTEXT.Pipe()
            arguments = (theirs, rank, size, store, collective_timeout)
            process = _CONTEXT.Process(target=_serve, name=str(rank), args=arguments, daemon=True)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def _outcomes(self, function, args, kwargs):
        """(rank, outcome) pairs, as ranks finish."""
        call = pickle.dumps((function, args, kwargs))
        # Other libraries add filters for their own kinds of warning, which a rank would have to import.
        filters = pickle.dumps([entry for entry in warnings.filters if entry[2].__module__ == "builtins"])
        for pipe in self.pipes:
            pipe.send((function.__module__, sys.modules[function.__module__].__file__, filters, call))
        waiting = {pipe: rank for rank, pipe in enumerate(self.pipes)}
        deadline = time.monotonic() + self.timeout
        while waiting:
            ready = multiprocessing.connection.wait(waiting, max(0, deadline - time.monotonic()))
            if not ready:
                raise TimeoutError(f"Ranks {list(waiting.values())} still ran after {self.timeout} s.")
            for pipe in ready:
                try:
                    outcome = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    outcome = Outcome(error="The process died.", died=True)
                yield waiting.pop(pipe), outcome

    def attempt(self, function, *args, **kwargs):
        """Every rank's `Outcome`, whether or not it failed."""
        outcomes = dict(self._outcomes(function, args, kwargs))
        return [outcomes[rank] for rank in sorted(outcomes)]

    def run(self, function, *args, **kwargs):
        """Every rank's result. The first failure ends all ranks, which might be waiting for that one."""
        values = {}
        try:
            for rank, outcome in self._outcomes(function, args, kwargs):
                if outcome.error is not None:
                    raise AssertionError(f"Rank {rank} of {len(self.pipes)} failed:\n{outcome.error}")
                values[rank] = outcome.value
        except BaseException:
            self.close()
            raise
        return [values[rank] for rank in sorted(values)]

    def close(self):
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self.pipes):
            process.join()
            pipe.close()
        self.pipes, self.processes = [], []
        self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()


def run(size, function, *args, **kwargs):
    """Each rank's result of `function(*args, **kwargs)`, in a world that is kept for later calls."""
    if size not in _worlds or not _worlds[size].processes:
        _worlds[size] = Ranks(size)
    return _worlds[size].run(function, *args, **kwargs)


@atexit.register
def close_kept_worlds():
    while _worlds:
        _worlds.popitem()[1].close()
