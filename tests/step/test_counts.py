"""The host's work in a warm step, in exact counts. On a GPU they decide how soon the first kernel starts."""

import collections
import sys

import pytest
import torch
from support.optimizers import assert_same, parameters, set_grads
from torch.utils._python_dispatch import TorchDispatchMode

import stepfuse as sf
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.optim.linalg.newton_schulz import orthogonalized
from stepfuse.runtime import batches, calls
from stepfuse.runtime.cache import Cache
from stepfuse.runtime.tasks import Task

BLOCK = [(8,), (8,), (8, 24), (24,), (8, 8), (8,), (8,), (8,), (8, 32), (32,), (32, 8), (8,)]
MIXED = [(50, 8), (16, 8), *BLOCK * 6, (8,), (8,)]  # 76 tensors, as DistilGPT2 has
ALTERNATING = [(8, 12), (8,)] * 38


def warm(optimizer, params):
    """A step that is like the three before it, but for its rates and its gradients' addresses."""
    for step in range(4):
        if step:
            optimizer.step()
        set_grads(params, step)
        for group in optimizer.param_groups:
            group["lr"] *= 0.9
    return optimizer.step


@pytest.fixture(autouse=True)
def _no_global_hooks(monkeypatch):
    """Other tests' hashed tables and ZeRO leave hooks on every optimizer's step."""
    for name in ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks"):
        monkeypatch.setattr(sys.modules["torch.optim.optimizer"], name, {})


def python_calls(work):
    calls = collections.Counter()

    def count(frame, event, argument):
        calls[frame.f_code.co_name] += event == "call"

    sys.setprofile(count)
    try:
        work()
    finally:
        sys.setprofile(None)
    return calls


def warm_backward(keywords):
    """A backward pass with 76 small gradients, its step and `zero_grad`."""
    params = parameters([(64, 64), (64,)] * 38)
    optimizer = sf.optim.AdamW(params, **keywords)
    total = torch.stack([(2 * param).sum() for param in params]).sum()

    def work():
        total.backward(retain_graph=True)
        optimizer.step()
        optimizer.zero_grad()

    work(), work()
    return work


def test_python_calls_in_backward():
    assert python_calls(warm_backward({"in_backward": True})).total() <= 1500


@pytest.mark.parametrize("keywords", [{"in_backward": True}, {"grad_dtype": "int8"}], ids=list)
def test_launches_in_backward(keywords, monkeypatch):
    """Kernels are counted, and not run. Operators count too, but for backward's own."""
    own, kernels = operators(warm_backward({})), []
    monkeypatch.setenv("STEPFUSE_BACKEND", "triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr("stepfuse.backends.triton.job.launcher", lambda *_: lambda *_: kernels.append(1))
    monkeypatch.setattr("stepfuse.optim.gradients.consumer._prepared", Cache(9))
    try:
        work = warm_backward(keywords)
        kernels.clear()
        counts = operators(work) - own
    finally:
        batches.shared_jobs.cache_clear()
    del counts["new_empty"], counts["copy_"]  # allocations, and uploads of new addresses
    assert 0 < len(kernels) + counts.total() <= 12


class Operators(TorchDispatchMode):
    """Counts the operators that would each be a launch on a GPU."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if operator.namespace == "aten" and not operator.is_view and not name.startswith(("empty", "_local")):
            self.counts[name] += 1
        return operator(*args, **(kwargs or {}))


def operators(work):
    with Operators() as mode:
        work()
    return mode.counts


def test_python_calls_in_a_clipped_step():
    params = parameters(MIXED)
    calls = python_calls(warm(sf.optim.AdamW(params, max_grad_norm=1.0), params))
    assert calls.total() <= 80, calls


def test_python_calls_with_a_group_for_each_tensor():
    params = parameters(MIXED)
    groups = [
        {"params": [p], "lr": 1e-4 * (1 + k), "weight_decay": 0.1 * (k % 2)} for k, p in enumerate(params)
    ]
    calls = python_calls(warm(sf.optim.AdamW(groups), params))
    assert calls.total() <= 600, calls
    assert calls["stages"] == 2  # with decay, and without


@pytest.mark.parametrize("shapes", [MIXED, ALTERNATING], ids=["mixed", "alternating"])
def test_python_calls_in_muon_with_adamw(shapes):
    params = parameters(shapes)
    calls = python_calls(warm(sf.optim.MuonAdamW(params), params))
    assert calls.total() <= 600, calls


@pytest.mark.parametrize(
    ("keywords", "most"), [({}, 0), ({"max_grad_norm": 1.0}, 4), ({"skip_nonfinite": True}, 9)]
)
def test_operators_beside_the_kernels(keywords, most):
    params = [*parameters(MIXED), *parameters(MIXED, torch.bfloat16)]
    assert operators(warm(sf.optim.AdamW(params, **keywords), params)).total() <= most


def test_more_matrices_of_a_shape_take_no_more_operators():
    counts = []
    for copies in (2, 9):
        params = parameters([(8, 24), (24, 8)] * copies)
        counts.append(operators(warm(sf.optim.Muon(params), params)))
    assert counts[0] == counts[1] and counts[0]["baddbmm"] == 2 * 2 * 5 and not counts[0]["stack"]


@pytest.mark.parametrize(("width", "stacks"), [(768, [12, 2, 10, 16, 32]), (2048, [2] * 12 + [8] * 6)])
def test_a_gpu_stacks_muons_matrices_within_a_bound(width, stacks, monkeypatch):
    """Twelve blocks' matrices, on the meta device. Each stack is one Newton-Schulz iteration."""
    params = parameters([(4, 4)])
    optimizer = sf.optim.Muon(params)
    warm(optimizer, params)()
    (small,) = list(optimizer._updater._planner._plans.values())[-1].updates[0].tasks
    tasks = []
    for shape in [*[(width, width)] * 4, (4 * width, width), (width, 4 * width)] * 12:
        large = {"shape": shape, "strides": (shape[1], 1), "device": "meta"}
        buffers = {name: b._replace(**large) if b.shape else b for name, b in small.buffers.items()}
        tasks.append(Task(small.program, shape, buffers, collections.defaultdict(float)))
    monkeypatch.setenv("STEPFUSE_BACKEND", "eager")
    found = []
    for batch in batches.batches_of(TORCH, [(task, collections.defaultdict(int)) for task in tasks], True):
        column = [torch.empty(task.whole, device="meta") for task in batch.tasks]
        assert sum(matrix.numel() for matrix in column) <= batches.MOST_SCRATCH_ON_DEVICE
        found += map(len, calls._stacks([column], len(column)))
    assert found == stacks


def test_off_the_cpu_a_tall_matrix_is_never_transposed():
    stack = torch.empty(3, 64, 16, dtype=torch.bfloat16, device="meta")
    assert orthogonalized(stack, 3.0, -4.0, 2.0, 5, 1e-7).is_contiguous()


def test_a_divided_group_keeps_its_positions():
    """Rounding noise depends on the position, and each tensor's must be as in a group of its own."""
    results = []
    for is_divided in (True, False):
        params = parameters([(6, 4), (70,), (4, 6), (70,)], torch.bfloat16)
        groups = [{"params": params}] if is_divided else [{"params": [param]} for param in params]
        warm(sf.optim.MuonAdamW(groups, stochastic_rounding=True, max_grad_norm=1.0), params)()
        results.append(params)
    assert_same(*results)


@sf.rule(state={"kept": sf.State(shape=lambda shape: shape)})
def overwriting(param, grad, state, *, reads_again):
    doubled = grad * 2
    if reads_again:
        state.kept = sf.call(torch.clone, doubled)
    zeros = sf.call(torch.Tensor.zero_, doubled, batched=True)
    return param + zeros + (sf.call(torch.clone, doubled) if reads_again else doubled)


@pytest.mark.parametrize("reads_again", [False, True])
def test_nobody_sees_a_call_overwrite_its_argument(reads_again):
    params, grads = [torch.zeros(2, 3) for _ in range(3)], [torch.full((2, 3), k + 1.0) for k in range(3)]
    sf.Stepper(overwriting, params, reads_again=reads_again).step(grads)
    assert_same(params, [torch.full((2, 3), 2 * k + 2.0) for k in range(3)])


@sf.rule
def thresholded(param, grad, state, *, lr=1.0, pair=(0.0, 0.0)):
    return param - (lr if lr > 0.5 else 10 * lr) * grad - (pair[0] if pair[1] > 0 else 0)


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_a_changed_number_that_a_branch_reads_is_followed(kind):
    param, pair = torch.zeros(1, dtype=torch.float64), [0.0, 0.0]
    stepper, expected = sf.Stepper(thresholded, [param], pair=pair), 0.0
    for lr, pair[0], pair[1] in [
        (1, 0, 0),
        (0.75, 1, 0),
        (0.25, 2, 1),
        (0.125, 4, 1),
        (2, 8, -1),
        (0.25, 8, 1),
    ]:
        stepper.step([torch.ones_like(param)], lr=kind(float(lr)))
        expected -= (lr if lr > 0.5 else 10 * lr) + (pair[0] if pair[1] > 0 else 0)
        assert param.item() == expected
