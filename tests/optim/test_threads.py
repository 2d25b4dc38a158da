"""Thread counts, forks, concurrent steps and interruptions."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.optimizers import ADAMW, BY_NAME, assert_same, parameters, set_grads, train, trained

import stepfuse as sf
from stepfuse.step.updater import Updater

SHAPES = [(700, 900), (70_001,), (5,)]


def test_results_are_the_same_bits_at_any_thread_count():
    previous, results = torch.get_num_threads(), []
    try:
        for counts in ((1, 1, 1), (2, 5, 3)):
            params = parameters(SHAPES, torch.float64)
            optimizer = BY_NAME["LAMB"].ours(params, max_grad_norm=1.0)
            for step, count in enumerate(counts):
                torch.set_num_threads(count)
                train(optimizer, params, [step])
            results.append(params)
    finally:
        torch.set_num_threads(previous)
    assert_same(*results)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_thread_limits_are_respected_and_a_forked_child_can_step():
    script = """
        import os, signal, torch, stepfuse as sf
        def threads(): return len(os.listdir("/proc/self/task"))
        param = torch.zeros(1 << 21)
        param.grad = torch.ones(1 << 21)
        optimizer, idle = sf.optim.SGD([param], lr=1.0, max_grad_norm=1e9), threads()
        optimizer.step()
        assert threads() == idle
        torch.set_num_threads(2)
        param.grad.mul_(1)
        pooled = threads()
        optimizer.step()
        assert threads() == pooled, "a second pool was started"
        if (child := os.fork()) == 0:
            signal.alarm(30)
            optimizer.step()
            wrong = (param.numpy() != -3).any()
            for make in (sf.optim.AdamW, sf.optim.Adagrad, sf.optim.Adafactor):
                other = make([param])
                other.step()
                other.load_state_dict(other.state_dict())
            os._exit(int(wrong or torch.get_num_threads() != 2))
        assert os.waitpid(child, 0)[1] == 0
    """
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], env=environment, check=True, timeout=120)


def test_two_optimizers_step_from_two_threads():
    cases = [ADAMW, BY_NAME["LAMB"], ADAMW]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda case: trained(case.ours, SHAPES, 4, max_grad_norm=5.0), cases))
    assert_same(found, [trained(case.ours, SHAPES, 4, max_grad_norm=5.0) for case in cases])


def test_steps_on_one_optimizer_take_turns():
    param = torch.zeros(200_000)
    param.grad = torch.ones_like(param)
    optimizer = sf.optim.SGD([param], lr=1.0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: optimizer.step(), range(40)))
    assert (param == -40).all()


def test_an_interrupted_step_leaves_each_tensor_wholly_updated_or_untouched():
    params = [torch.zeros(300_000, dtype=dtype) for dtype in (torch.float32, torch.float64)]
    set_grads(params, 0)

    @sf.rule(state=("total",))
    def count(param, grad, state):
        state.total = state.total + 1
        return param + 1

    optimizer = sf.optim.from_rule(count)(params)
    optimizer.step()
    interrupted = 0
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in range(1, 40):
            try:
                signal.setitimer(signal.ITIMER_REAL, delay * 53e-6)
                for _ in range(5000):
                    optimizer.step()
            except KeyboardInterrupt:  # Python drops one that lands in a finalizer, so a few may be missed
                interrupted += 1
            assert torch.is_grad_enabled()
            for param in params:
                state = optimizer.state[param]
                assert (param == state["step"]).all() and (state["total"] == state["step"]).all()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert interrupted > 30


@pytest.mark.parametrize("route", ["optimizer", "stepper"])
def test_two_threads_take_the_first_step_in_turn(route, monkeypatch):
    param, grad = torch.zeros(3), torch.ones(3)
    if route == "stepper":
        stepper = sf.Stepper(sf.rules.sgd, [param], lr=1.0, momentum=0.5)
        step = functools.partial(stepper.step, [grad])
    else:
        param.grad, step = grad, sf.optim.SGD([param], lr=1.0, momentum=0.5).step
    meeting, update = threading.Barrier(2), Updater.step

    def after_meeting(*arguments):
        """Both threads get here together, having read the state, unless one waits for its turn."""
        with contextlib.suppress(threading.BrokenBarrierError):
            meeting.wait(0.3)
        update(*arguments)

    monkeypatch.setattr(Updater, "step", after_meeting)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: step(), range(2)))
    assert param.tolist() == [-2.5] * 3


def test_a_steppers_checkpoint_is_never_taken_inside_a_step():
    @sf.rule(state=("total",))
    def count(param, grad, state):
        state.total = state.total + 1
        return param

    params = [torch.zeros(100_000, dtype=dtype) for dtype in (torch.float32, torch.float64)]
    stepper = sf.Stepper(count, params)
    stepper.step(params)
    with ThreadPoolExecutor(1) as pool:
        stepping = pool.submit(lambda: [stepper.step(params) for _ in range(300)])
        while not stepping.done():
            first, second = stepper.state_dict()["state"]
            assert (first["total"] == first["step"]).all() and (second["total"] == first["step"]).all()
    assert stepper.state[0]["step"] == 301
