"""Keys age by optimizer steps, and by nothing else."""

import pytest
import torch

import stepfuse as sf
from stepfuse.compat import mindspore, paddle
from stepfuse.nn import HashEmbedding


class ThroughData(torch.optim.Optimizer):
    """An optimizer in the old style, which autograd does not see."""

    def __init__(self, params):
        super().__init__(params, {})

    def step(self):
        for param in self.param_groups[0]["params"]:
            param.data.sub_(param.grad)


class Subclass(torch.optim.SGD):
    def step(self):
        super().step()


class Wrapper(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner = inner

    def step(self):
        self.inner.step()


def by_stepper(params):
    stepper = sf.Stepper(sf.rules.sgd, params, lr=0.1)
    return lambda: stepper.step([params[0].grad])


STEPS = {
    "ours": lambda p: sf.optim.Adam(p).step,
    "Stepper": by_stepper,
    "MindSpore's": lambda p: mindspore.LazyAdam(p, weight_decay=0.1).step,
    "Paddle's": lambda p: paddle.Momentum(0.1, 0.9, p).step,
    "torch's": lambda p: torch.optim.SGD(p).step,
    "through data": lambda p: ThroughData(p).step,
    "a subclass": lambda p: torch.optim.SGD(p) and Subclass(p).step,  # torch now hooks both classes
    "ours, wrapped": lambda p: Wrapper(sf.optim.SGD(p)).step,
    "torch's, wrapped": lambda p: Wrapper(torch.optim.SGD(p)).step,
    "ours, compiled": lambda p: torch.compile(sf.optim.SGD(p).step, backend="eager"),
    "torch's, compiled": lambda p: torch.compile(torch.optim.SGD(p).step, backend="eager"),
}


def aging():
    table = HashEmbedding(1, evict_after=2)
    table.get([1])
    return table


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("looks_up_again", [True, False])
def test_each_step_counts_once_and_uses_the_keys_that_it_moves(name, looks_up_again):
    torch.compiler.reset()
    table, present = aging(), []
    step = STEPS[name]([table.weight])
    for number in range(4):
        if looks_up_again or not number:
            table.zero_grad()
            table([2]).sum().backward()
        step()
        present.append(table.keys().tolist())
    assert present == [[1, 2], [1, 2], [2], [2]]


def test_other_writes_to_the_weight_are_no_steps():
    table = aging()
    for _ in range(4):
        with torch.no_grad():
            table.weight.clamp_(-1, 1)
        torch.nn.init.normal_(table.weight)
        table.double().float()([2])
    assert 1 in table


def scaled(params):
    optimizer, scaler = torch.optim.SGD(params), torch.amp.GradScaler("cpu")
    return lambda: (scaler.scale(torch.ones(())), scaler.step(optimizer), scaler.update())


def scaled_and_fused(params):
    optimizer, scaler = sf.optim.SGD(params, fused=True), torch.amp.GradScaler("cpu")
    return lambda: (scaler.scale(torch.ones(())), scaler.step(optimizer), scaler.update())


SKIPS = {
    "skip_nonfinite": lambda p: sf.optim.SGD(p, skip_nonfinite=True).step,
    "wrapped": lambda p: Wrapper(sf.optim.SGD(p, skip_nonfinite=True)).step,
    "Stepper": lambda p: lambda: sf.Stepper(sf.rules.sgd, p, skip_nonfinite=True).step([p[0].grad]),
    "GradScaler": scaled,
    "GradScaler, fused": scaled_and_fused,
}


@pytest.mark.parametrize("name", SKIPS)
def test_skipped_steps_do_not_count(name):
    table = aging()
    step = SKIPS[name]([table.weight])
    for _ in range(4):
        (table([2]) * torch.inf).sum().backward()
        step()
    assert 1 in table


@pytest.mark.parametrize("kind", [sf.optim.SGD, torch.optim.SGD])
def test_steps_that_leave_the_table_out_do_not_count(kind):
    table, other = aging(), aging()
    other([2]).sum().backward()
    optimizer = kind([table.weight, other.weight])
    for _ in range(4):
        optimizer.step()
    assert 1 in table and 1 not in other


def test_watching_torchs_optimizers_adds_no_graph_break():
    aging()
    torch.compiler.reset()
    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    torch.compile(sf.optim.SGD([weight], lr=0.5).step, backend="eager", fullgraph=True)()
    report = torch._dynamo.explain(torch.optim.SGD([weight], lr=0.25).step)()
    assert weight.tolist() == [0.25, 0.25]
    assert not any("embedding" in str(reason.user_stack) for reason in report.break_reasons)
