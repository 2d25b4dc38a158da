"""examples/distributed_training.py, on ranks of our own and under torchrun."""

import contextlib
import io
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support import processes

import stepfuse as sf

EXAMPLE = Path(__file__).parents[2] / "examples/distributed_training.py"


def losses(text):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+)", text)}


def run_example(*arguments):
    """Runs it in a world that has started already, and that outlives it."""
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as printed:
        patch.setattr(sys, "argv", [EXAMPLE.name, *map(str, arguments)])
        patch.setattr("torch.cuda.is_available", lambda: False)
        for name in ("init_process_group", "destroy_process_group"):
            patch.setattr(sf.distributed, name, lambda **_: None)
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    return losses(printed.getvalue())


def test_every_mode_trains_and_a_checkpoint_resumes_on_fewer_ranks(tmp_path):
    expected = processes.run(1, run_example, "--steps", 40)[0]
    assert expected[40] < 0.8 * expected[20]
    zero = processes.run(2, run_example, "--mode", "zero", "--steps", 20)[0]
    before = processes.run(3, run_example, "--mode", "fsdp", "--steps", 20, "--checkpoint", tmp_path)[0]
    after = processes.run(2, run_example, "--mode", "fsdp", "--steps", 40, "--checkpoint", tmp_path)[0]
    assert list(after) == [40]
    assert {**zero, **after} == {**before, **after} == pytest.approx(expected, abs=2e-4)
    assert processes.run(2, run_example, "--mode", "adasum", "--steps", 40)[0][40] < expected[20]


@pytest.mark.slow
def test_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, *launcher, "--nproc-per-node=2", EXAMPLE, "--mode=adasum"]
    variables = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables) as process:
        try:
            found = losses(process.communicate(timeout=240)[0])
        finally:
            process.terminate()  # torchrun passes this on to its workers
    assert process.returncode == 0
    assert found[60] < 0.8 * found[20]
