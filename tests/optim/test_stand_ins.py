"""What users do with `.grad` works on a taken gradient: exactly if held, and to its rounding if coded."""

import copy
import io
import os

import numpy as np
import pytest
import torch
from support.optimizers import random
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm
from torch.utils.checkpoint import checkpoint

import stepfuse as sf
from stepfuse.bridge.tensors.stand_in import StandIn

MODES = {"coded": {"grad_dtype": "int8"}, "held": {"in_backward": True, "offload": "cpu"}}
each_mode = pytest.mark.parametrize("mode", MODES)


class Network(nn.Module):
    """Its gradients take blocks, rows and a vector's blocks, and one weight is used twice."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(64, 64), nn.Linear(64, 70)
        self.mix = nn.Linear(70, 20, bias=False)

    def forward(self, seed):
        x = random((5, 64), seed).to(self.mix.weight.dtype).requires_grad_()
        hidden = checkpoint(self.first, self.first(x).tanh(), use_reentrant=True)
        return self.mix(self.last(hidden)).square().sum()


def grads(model):
    return [param.grad for param in model.parameters()]


def is_kept(grad):
    return isinstance(grad, StandIn) and grad.gradient.plain is None


def for_each(change):
    def habit(model):
        with torch.no_grad():
            return [change(param) for param in model.parameters()]

    return habit


def assign_data(param):
    param.grad.data = param.grad.data / 3


def assign(param):
    param.grad = param.grad.clamp(min=0)


def write_through_numpy(param):
    param.grad.numpy()[::2] = 0


def write_a_row(param):
    param.grad[1] = 7.0


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def clip_in_two_calls(model):
    norm = get_total_norm(grads(model))
    clip_grads_with_norm_(model.parameters(), 0.5, norm)
    return [norm]


def again(zero):
    def habit(model):
        zero(model)
        model(9).backward()

    return habit


# These leave the gradients in their small form.
SPARING = {
    "clip by norm": lambda m: [clip_grad_norm_(m.parameters(), 0.5)],
    "clip by norm, foreach": lambda m: [clip_grad_norm_(m.parameters(), 0.5, foreach=True)],
    "clip by largest": lambda m: [clip_grad_norm_(m.parameters(), 0.5, "inf", foreach=True)],
    "clip by value": lambda m: clip_grad_value_(m.parameters(), 0.5),
    "clip by value, foreach": lambda m: clip_grad_value_(m.parameters(), 0.5, foreach=True),
    "clip in two calls": clip_in_two_calls,
    "norms": for_each(lambda p: p.grad.data.norm(2) + p.grad.norm(1) + p.grad.norm(dim=0).sum()),
    "norm after a negative factor": for_each(lambda p: p.grad.div_(-4).norm()),
    "foreach sum": lambda m: torch._foreach_add_(grads(m), [p.detach() for p in m.parameters()], alpha=3),
    "foreach factors": lambda m: torch._foreach_mul_(grads(m), [1.0, 2.0, 3.0, 4.0, 5.0]),
    "decay": for_each(lambda p: p.grad.data.add_(p.data, alpha=2.0).clone()),
    "add": for_each(lambda p: p.grad.add_(p).norm()),
    "mask": for_each(lambda p: p.grad.mul_(p > 0).norm()),
    "out": for_each(lambda p: torch.nan_to_num(p.grad, out=p.grad).norm()),
    "guard": for_each(lambda p: torch.isfinite(p.grad).all().float()),
    "copies": for_each(lambda p: copy.deepcopy(p.grad) + saved(p.grad) + torch.tensor(p.grad.tolist())),
    "new": for_each(lambda p: p.grad.new_tensor([2.0]) + p.grad.data.new(3).fill_(1)),
    "print": for_each(lambda p: torch.tensor(float(repr(p.grad).startswith("tensor(")))),
    "zeros": again(lambda m: m.zero_grad(set_to_none=False)),
    "none": again(lambda m: m.zero_grad()),
    "view, and another pass": again(for_each(lambda p: p.grad.view(-1).mul_(0.5))),
}
OTHERS = {
    "flat": lambda m: [torch.cat([grad.flatten() for grad in grads(m)])],
    "numpy": for_each(lambda p: torch.from_numpy(np.asarray(p.grad.detach().cpu()))),
    "dlpack": for_each(lambda p: torch.from_dlpack(p.grad)),
    "write through numpy": lambda m: for_each(write_through_numpy)(m) and None,
    "write a row": lambda m: for_each(write_a_row)(m) and None,
    "assign": lambda m: for_each(assign)(m) and None,
    "assign data": lambda m: for_each(assign_data)(m) and None,
    "apply": for_each(lambda p: p.grad.apply_(abs)),
    "copy into": for_each(lambda p: p.grad.copy_(p)),
    "convert": lambda m: m.double() and None,
    "convert to the same": lambda m: m.to("cpu") and None,
    "second order": lambda m: m.mix(torch.ones(70)).square().sum().backward(create_graph=True),
    "our own kernels": for_each(lambda p: sf.nn.functional.silu(p.grad)),
}


def stepped(make, habit):
    """What a habit returns, the step that follows it, and whether the gradients were still small."""
    model = Network()
    optimizer = make(model.parameters())
    start = [param.detach().clone() for param in model.parameters()]
    model(0).backward()
    model(1).backward()
    found = [value.detach().clone() for value in habit(model) or ()]
    were_kept = all(map(is_kept, grads(model)))
    optimizer.step()
    return [*found, *(param.detach() - old for param, old in zip(model.parameters(), start))], were_kept


def assert_agree(mode, found, expected):
    for own, right in zip(found, expected, strict=True):
        assert type(own) is torch.Tensor and own.dtype == right.dtype and own.shape == right.shape
        assert (own - right).norm() <= (0.03 if mode == "coded" else 1e-5) * right.norm()


@each_mode
@pytest.mark.parametrize("name", [*SPARING, *OTHERS])
@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_a_habit_gives_torchs_result(mode, name):
    habit = {**SPARING, **OTHERS}[name]
    expected, _ = stepped(lambda params: torch.optim.SGD(params, lr=1.0, foreach=False), habit)
    found, were_kept = stepped(lambda params: sf.optim.SGD(params, lr=1.0, **MODES[mode]), habit)
    assert_agree(mode, found, expected)
    assert were_kept or name in OTHERS


@each_mode
@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_unscales_and_skips(mode, fused):
    results = []
    for make in (torch.optim.SGD, lambda p, lr: sf.optim.SGD(p, lr, fused=fused, **MODES[mode])):
        model, scaler = Network(), torch.amp.GradScaler("cpu", init_scale=1024.0)
        optimizer, start = make(model.parameters(), 1e-3), model.last.weight.detach().clone()
        for step in range(4):
            scaler.scale(model(step) * (torch.inf if step == 1 else 1)).backward()
            if step == 2:
                scaler.unscale_(optimizer)
                clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert scaler.get_scale() == 512
        results.append([model.last.weight.detach() - start])
    assert_agree(mode, *results)


@each_mode
def test_memory_that_someone_else_holds_stays_the_gradient(mode):
    model = Network()
    optimizer = sf.optim.SGD(model.parameters(), lr=1.0, **MODES[mode])
    flat, own = torch.zeros(64 + 70), torch.zeros(20, 70)
    model.first.bias.grad, model.last.bias.grad, model.mix.weight.grad = flat[:64], flat[64:], own
    model(0).backward()
    view = model.last.weight.grad.view(-1)
    model(1).backward()
    start = copy.deepcopy(model.state_dict())
    for tensor in (flat, own, view):
        assert tensor.any()
        tensor.zero_()
    optimizer.step()
    moved = [name for name, value in model.state_dict().items() if not torch.equal(value, start[name])]
    assert moved == ["first.weight"]


@each_mode
@pytest.mark.parametrize("is_earlier", [True, False])
def test_memory_that_a_hook_has_seen_stays_the_gradient(mode, is_earlier):
    """Whoever has its address may write it later, as an asynchronous collective does."""
    param, addresses = nn.Parameter(torch.zeros(64)), []
    optimizer = None if is_earlier else sf.optim.SGD([param], lr=1.0, **MODES[mode])
    param.register_post_accumulate_grad_hook(lambda param: addresses.append(param.grad.data_ptr()))
    optimizer = optimizer or sf.optim.SGD([param], lr=1.0, **MODES[mode])
    for _ in range(2):
        (2 * param).sum().backward()
        assert not is_kept(param.grad) and param.grad.data_ptr() == addresses[-1]


@each_mode
def test_slices_of_one_gradient_are_taken(mode):
    params = [nn.Parameter(torch.ones(64)) for _ in range(3)]
    optimizer = sf.optim.SGD(params, **MODES[mode])
    torch.cat(params).square().sum().backward()
    assert all(is_kept(param.grad) for param in optimizer.param_groups[0]["params"])


@each_mode
def test_a_gradient_that_is_put_aside_keeps_its_values(mode):
    model = Network()
    optimizer = sf.optim.SGD(model.parameters(), **MODES[mode])
    model(0).backward()
    aside, expected = grads(model), [grad.clone() for grad in grads(model)]
    optimizer.zero_grad()
    model(1).backward()
    assert all(map(torch.equal, aside, expected))


@each_mode
@pytest.mark.parametrize("make", [torch.optim.AdamW, sf.optim.AdamW])
def test_another_optimizer_reads_the_stand_ins(mode, make):
    results = []
    for keywords in ({}, MODES[mode]):
        model = Network()
        other, start = make(model.parameters(), eps=10.0, weight_decay=0), model.last.weight.detach().clone()
        taker = sf.optim.SGD(model.parameters(), **keywords)
        model(0).backward()
        assert is_kept(model.last.weight.grad) == bool(keywords)
        other.step()
        results.append([model.last.weight.detach() - start])
        del taker
    assert_agree(mode, *reversed(results))


@each_mode
def test_a_stand_ins_address_is_never_followed(mode):
    model = Network()
    optimizer = sf.optim.SGD(model.parameters(), **MODES[mode])
    model(0).backward()
    other = torch.zeros(70)
    for grad in (model.last.bias.grad, model.last.bias.grad.data):
        with pytest.raises(RuntimeError, match="incompatible"):
            other.data = grad
        with pytest.raises(RuntimeError, match="data pointer"):
            torch.utils.dlpack.to_dlpack(grad)
    with pytest.raises(RuntimeError, match="layout"):
        model.last.weight.grad.t_()
    optimizer.step()


@each_mode
def test_swapped_parameters_are_hooked_again(mode):
    model = Network()
    optimizer = sf.optim.SGD(model.parameters(), lr=0.0, **MODES[mode])
    torch.utils.swap_tensors(model.mix.weight, nn.Parameter(torch.ones(20, 70)))
    for step in range(2):
        optimizer.zero_grad()
        model(0).backward()
        assert is_kept(model.mix.weight.grad) == (step == 1)
        optimizer.step()


@each_mode
def test_clipping_and_the_step_in_compiled_code(mode):
    def finish(model, optimizer):
        norm = clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        return norm

    results = []
    for keywords, run in ((MODES[mode], torch.compile(finish, backend="eager")), ({}, finish)):
        model = Network()
        optimizer, start = (
            sf.optim.SGD(model.parameters(), 1.0, **keywords),
            model.mix.weight.detach().clone(),
        )
        model(0).backward()
        results.append([run(model, optimizer), model.mix.weight.detach() - start])
    assert_agree(mode, *results)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_cannot_add_to_its_parents_files(tmp_path):
    param = nn.Parameter(torch.zeros(1000))
    optimizer = sf.optim.SGD([param], lr=1.0, in_backward=True, offload="disk", offload_dir=tmp_path)
    param.sum().backward()
    if (child := os.fork()) == 0:
        try:
            (100 * param).sum().backward()
            param.grad.norm()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    optimizer.step()
    assert param.eq(-1).all()
