"""A step is whole or absent, wherever a signal, an error or an autocast block meets it."""

import copy
import faulthandler
import signal
import sys
import threading

import numpy as np
import pytest
import torch

import stepfuse as sf
from stepfuse import interrupts
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.interrupts import uninterrupted
from stepfuse.step.request import Group, StepOptions
from stepfuse.step.updater import Updater


@pytest.fixture
def handle():
    """Sets signal handlers for one test."""
    previous = {}
    yield lambda number, handler: previous.setdefault(number, signal.signal(number, handler))
    for number, handler in previous.items():
        signal.signal(number, handler)


def test_handlers_run_in_order_as_the_outermost_block_ends(handle):
    events = []

    def save(number, frame):
        events.append("saved")

    handle(signal.SIGALRM, signal.default_int_handler)
    handle(signal.SIGTERM, save)
    with pytest.raises(KeyboardInterrupt), uninterrupted:
        with uninterrupted:
            signal.raise_signal(signal.SIGALRM)
            signal.raise_signal(signal.SIGTERM)
        events.append("finished")
    assert events == ["finished", "saved"]
    assert signal.getsignal(signal.SIGTERM) is save


def test_ctrl_c_gets_through_a_block_that_hangs(handle, monkeypatch):
    handle(signal.SIGINT, signal.default_int_handler)
    events = []
    with pytest.raises(KeyboardInterrupt), uninterrupted:
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        events.append("waited")
        monkeypatch.setattr(interrupts, "PATIENCE", 0.0)
        signal.raise_signal(signal.SIGINT)
        events.append("hung")
    assert events == ["waited"]


def test_a_handler_set_in_the_block_and_a_native_one_both_stay(handle, tmp_path):
    events = []
    handle(signal.SIGTERM, lambda *_: events.append("first"))
    with open(tmp_path / "stack", "w") as file:
        faulthandler.register(signal.SIGTERM, file, chain=True)
        with uninterrupted:
            pass
        signal.raise_signal(signal.SIGTERM)
        faulthandler.unregister(signal.SIGTERM)
    assert "test_a_handler_set" in (tmp_path / "stack").read_text()
    with uninterrupted:
        signal.signal(signal.SIGTERM, lambda *_: events.append("second"))
    signal.raise_signal(signal.SIGTERM)
    assert events == ["first", "second"]


def test_a_block_on_another_thread_holds_back_nothing(handle):
    handle(signal.SIGALRM, signal.default_int_handler)
    inside, done = threading.Event(), threading.Event()

    def work():
        with uninterrupted:
            inside.set()
            done.wait()

    thread = threading.Thread(target=work)
    thread.start()
    inside.wait()
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGALRM)
    finally:
        done.set()
        thread.join()


def weights():
    generator = torch.Generator().manual_seed(0)
    params = [torch.randn(8, 6, generator=generator, dtype=dtype) for dtype in (torch.float32, torch.float64)]
    for param in params:
        param.grad = torch.randn(8, 6, generator=generator, dtype=param.dtype)
    return params


@pytest.mark.parametrize(
    ("kind", "keywords"), [("AdamW", {"offload": "cpu"}), ("Muon", {}), ("Prodigy", {"max_grad_norm": 1.0})]
)
def test_a_handler_sees_only_whole_steps(kind, keywords, handle):
    """The signal comes at every fifth call and return of a step, and its handler looks at everything."""
    params, seen = weights(), []
    optimizer = getattr(sf.optim, kind)(params, **keywords)

    def look():
        return [t.tolist() for p in params for t in (p, *optimizer.state[p].values())]

    def signal_sometimes(frame, event, argument):
        events.append(event)
        if len(events) % 5 == 0:
            signal.raise_signal(signal.SIGTERM)

    optimizer.step()
    before, events = look(), []
    handle(signal.SIGTERM, lambda *_: seen.append(look()))
    sys.setprofile(signal_sometimes)
    try:
        optimizer.step()
    finally:
        sys.setprofile(None)
    after = look()
    assert before in seen and after in seen and all(each in (before, after) for each in seen)


def failing_rule(fails):
    def halve(array):
        if fails(array):
            raise MemoryError("no room")
        return array / 2

    @sf.rule(state={"total": sf.State(start=5.0)})
    def rule(param, grad, state):
        state.total = state.total + 1
        return param - sf.call(halve, grad)

    return rule


def test_a_step_that_raises_before_its_first_write_never_happened():
    failing = [True]
    param, grad = np.zeros(4, np.float32), np.ones(4, np.float32)
    stepper = sf.Stepper(failing_rule(lambda array: failing[0]), [param])
    with pytest.raises(MemoryError):
        stepper.step([grad])
    assert stepper.state == [{}] and not param.any()
    failing[0] = False
    stepper.step([grad])
    assert (param == -0.5).all() and (stepper.state[0]["total"] == 6).all()


@pytest.mark.parametrize("route", ["stepper", "optimizer"])
def test_a_step_that_raises_halfway_is_refused_until_a_load(route):
    failing, params = [False], weights()
    rule = failing_rule(lambda array: failing[0] and array.dtype == torch.float64)
    owner = sf.Stepper(rule, params) if route == "stepper" else sf.optim.from_rule(rule)(params)
    arguments = [[param.grad for param in params]] if route == "stepper" else []
    owner.step(*arguments)
    saved, failing[0] = copy.deepcopy(owner.state_dict()), True
    with pytest.raises(MemoryError):
        owner.step(*arguments)
    failing[0] = False
    for action in (lambda: owner.step(*arguments), owner.state_dict, lambda: copy.deepcopy(owner)):
        with pytest.raises(RuntimeError, match="raised halfway"):
            action()
    owner.load_state_dict(saved)
    owner.step(*arguments)
    assert all((owner.state_dict()["state"][index]["total"] == 7).all() for index in range(2))


@pytest.mark.parametrize(("kind", "in_backward"), [("Muon", False), ("SOAP", False), ("SOAP", True)])
def test_autocast_does_not_reach_the_step(kind, in_backward):
    def train(is_inside):
        source = weights()[0]
        param = source.clone().requires_grad_()
        optimizer = getattr(sf.optim, kind)([param], in_backward=in_backward)
        for _ in range(3):
            with torch.autocast("cpu", torch.float16, enabled=is_inside):
                (param * param * source.grad).sum().backward()
                optimizer.step()
                assert torch.is_autocast_enabled("cpu") == is_inside
            optimizer.zero_grad()
        return param

    assert torch.equal(train(True), train(False))


def test_an_open_autocast_block_sees_the_new_weights():
    weight = torch.ones(2, 2, requires_grad=True)
    weight.grad = torch.ones(2, 2)
    with torch.autocast("cpu", torch.bfloat16):
        assert (torch.eye(2) @ weight == 1).all()
        sf.optim.SGD([weight], lr=0.5).step()
        assert (torch.eye(2) @ weight == 0.5).all()


def test_a_later_bucket_does_not_hide_one_that_was_torn():
    failing, params = [True], weights()
    rule = failing_rule(lambda array: failing[0] and array.dtype == torch.float64)
    grads, states, updater = [param.grad for param in params], [{}, {}], Updater(TORCH)
    updater.begin([Group(rule, params, {})], states, states.__setitem__, StepOptions())
    with pytest.raises(MemoryError):
        updater.apply([0, 1], grads)
    failing[0] = False
    with pytest.raises(RuntimeError, match="raised halfway"):
        updater.apply([1], grads[1:])
