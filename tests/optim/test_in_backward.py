"""`in_backward=True` gives the ordinary step's bits, or an error."""

import contextlib
import copy
import gc
import math
import signal

import pytest
import torch
from support.optimizers import CASES, assert_same, each, each_storage, random, snapshot
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepfuse as sf
from stepfuse.bridge.tensors.adapter import TorchAdapter
from stepfuse.bridge.tensors.stand_in import StandIn
from stepfuse.compat import mindspore, paddle
from stepfuse.optim.gradients import consumer, spent
from stepfuse.runtime import offload
from stepfuse.runtime.adapter import CopyStream

each_place = pytest.mark.parametrize("place", [None, "cpu"])


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    """Each of the network's gradients fills one."""
    monkeypatch.setattr(consumer, "SMALLEST_BUCKET", 8000)


def is_taken(param):
    return isinstance(param.grad, StandIn) and param.grad.gradient.plain is None


class Network(nn.Module):
    """It has a tied weight, and a layer that only some batches use."""

    def __init__(self, dtype=torch.float32, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.rare, self.last = (nn.Linear(70, 70, bias=False, dtype=dtype) for _ in range(3))
        self.reentrant = reentrant

    def forward(self, seed):
        x = random((3, 70), seed, self.first.weight.dtype).requires_grad_()
        x = (
            self.first(x)
            if self.reentrant is None
            else checkpoint(self.first, x, use_reentrant=self.reentrant)
        )
        x = self.rare(x.tanh()) if seed % 3 == 0 else x.tanh()
        return self.first(self.last(x)).float().square().mean()


def run(make, passes=1, dtype=torch.float32, set_to_none=True, reentrant=None, **keywords):
    model = Network(dtype, reentrant)
    optimizer = make(list(model.parameters()), **keywords)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    if hasattr(optimizer, "train"):
        optimizer.train()
    for step in range(4):
        with optimizer.accumulating():
            for number in range(1, passes):
                model(10 * step + number).backward()
        model(step).backward()
        if keywords.get("in_backward"):
            assert is_taken(model.first.weight) and is_taken(model.last.weight)
        optimizer.step()
        optimizer.zero_grad(set_to_none)
        scheduler.step()
    return snapshot(optimizer), [group.get("step") for group in optimizer.param_groups]


def assert_ordinary(make, **keywords):
    found, expected = run(make, in_backward=True, **keywords), run(make, **keywords)
    assert_same(found[0], expected[0])
    assert found[1] == expected[1]


@each([case for case in CASES if case.name != "SparseAdam"])
def test_every_optimizer(case):
    assert_ordinary(case.ours, passes=2, offload="cpu" if case.name == "Prodigy" else None)


@each_place
@each_storage
def test_every_storage(storage, place):
    assert_ordinary(
        sf.optim.AdamW, passes=3, dtype=torch.bfloat16, offload=place, max_tensor_norm=0.1, **storage
    )


PORTED = {
    "paddle": lambda p, **k: paddle.AdamW(0.1, parameters=p, **k),
    "mindspore": lambda p, **k: mindspore.Adam(p, [0.1, 0.2, 0.3, 0.4], weight_decay=0.1, **k),
    "own rule": sf.optim.from_rule(sf.rules.lamb),
}


@pytest.mark.parametrize("make", PORTED.values(), ids=PORTED)
def test_ported_optimizers_and_own_rules(make):
    assert_ordinary(make)


@each_place
def test_zeros_left_by_zero_grad_still_move_an_unused_weight(place):
    assert_ordinary(sf.optim.AdamW, set_to_none=False, offload=place)


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_with_offload_clipping_and_any_number_of_passes_are_exact(place, tmp_path, monkeypatch):
    monkeypatch.setattr(offload, "BUCKET", 1000)
    results = []
    for keywords in (
        {},
        {"in_backward": True, "offload": place, "offload_dir": tmp_path if place == "disk" else None},
    ):
        model = Network(torch.bfloat16, reentrant=True)
        optimizer = sf.optim.AdamW(
            model.parameters(), master_weights=True, max_grad_norm=0.01, skip_nonfinite=True, **keywords
        )
        for step in range(4):
            model(99).backward()
            optimizer.zero_grad()
            for number in range(3):
                (model(step + number) * (torch.inf if step == 1 else 1)).backward()
            optimizer.step()
            assert optimizer.skipped == (step == 1)
        results.append((snapshot(optimizer), optimizer.grad_norm))
    assert_same(*results)


def test_gradients_leave_while_backward_goes_on(monkeypatch):
    """A GPU's copies are asynchronous. This stand-in holds each back until someone waits for it."""
    queue, lengths, copy_now = [], [], CopyStream.send

    def wait(self, ticket=None):
        lengths.append(len(queue))
        while queue and (ticket is None or any(pairs is ticket for pairs in queue)):
            copy_now(self, queue.pop(0))

    monkeypatch.setattr(offload, "BUCKET", 1500)
    monkeypatch.setattr(CopyStream, "send", lambda self, pairs: queue.append(pairs) or pairs)
    monkeypatch.setattr(CopyStream, "wait", wait)
    monkeypatch.setattr(CopyStream, "finish", wait)
    assert_ordinary(sf.optim.AdamW, passes=2, offload="cpu")
    model = Network()
    optimizer = sf.optim.AdamW(model.parameters(), in_backward=True, offload="cpu")
    lengths.clear()
    model(0).backward()
    assert len(queue) == 1 and set(lengths) == {2}
    optimizer.zero_grad()


def test_checkpointing_a_tied_weight_is_exact_or_raises():
    assert_ordinary(sf.optim.AdamW, reentrant=False)
    with pytest.raises(RuntimeError, match=r"second gradient.*use_reentrant=False"):
        run(sf.optim.AdamW, reentrant=True, in_backward=True)


def begun(**keywords):
    model = Network()
    optimizer = sf.optim.AdamW(model.named_parameters(), in_backward=True, **keywords)
    model(0).backward()
    return model, optimizer


def test_a_second_pass_never_updates_twice():
    model, optimizer = begun()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=r"last\.weight.*accumulating"):
        model(0).backward()
    optimizer.step()
    assert_same(model.state_dict(), before)
    model(1).backward()
    assert not torch.equal(model.last.weight, before["last.weight"])


@pytest.mark.parametrize(
    "action",
    [
        lambda optimizer: optimizer.zero_grad(),
        lambda optimizer: optimizer.load_state_dict({}),
        lambda optimizer: optimizer.add_param_group({"params": [torch.ones(1)]}),
        lambda optimizer: optimizer.param_groups[0].update(lr=0.5) or optimizer.step(),
        lambda optimizer: setattr(optimizer, "max_tensor_norm", 1.0) or optimizer.step(),
    ],
)
def test_what_comes_too_late_raises(action):
    with pytest.raises(RuntimeError, match=r"between backward\(\) and step\(\).*grad_dtype"):
        action(begun()[1])


@pytest.mark.parametrize(
    "restore",
    [
        lambda model, saved: model.load_state_dict(saved),
        lambda model, saved: setattr(model.last.weight, "data", saved["last.weight"]),
    ],
)
def test_a_weight_that_is_restored_before_the_step_raises(restore):
    model, optimizer = begun()
    restore(model, Network().state_dict())
    with pytest.raises(RuntimeError, match=r"A weight was written between.*grad_dtype"):
        optimizer.step()


@pytest.mark.parametrize("passes", [(False,), (True, False), (True,)], ids=str)
def test_gradients_in_the_callers_buffer_wait_for_the_step(passes):
    results = []
    for in_backward in (True, False):
        model, flat = Network(), torch.zeros(2, 70, 70)
        optimizer = sf.optim.SGD(model.parameters(), lr=1.0, in_backward=in_backward)
        model.first.weight.grad, model.last.weight.grad = flat
        for _ in range(3):
            for accumulates in passes:
                with optimizer.accumulating() if accumulates else contextlib.nullcontext():
                    model(1).backward()
            flat /= flat.norm()
            optimizer.step()
            flat.zero_()
        results.append(snapshot(optimizer))
    assert_same(*results)


def test_an_earlier_hook_may_edit_and_keep_the_gradient():
    model, kept = Network(), []
    model.first.weight.register_post_accumulate_grad_hook(lambda param: nn.utils.clip_grad_value_(param, 0.0))
    model.last.weight.register_post_accumulate_grad_hook(lambda param: kept.append(param.grad))
    optimizer = sf.optim.SGD(model.parameters(), lr=1.0, in_backward=True)
    model(1).backward()
    kept[0].zero_()
    optimizer.step()
    assert_same(model.state_dict(), Network().state_dict())


class AwayFromHost(TorchAdapter):
    class Norms(torch.Tensor):
        is_cpu, is_cuda = False, True

    def zeros(self, *arguments):
        return super().zeros(*arguments).as_subclass(self.Norms)


def test_the_host_looks_at_norms_only_until_a_parameter_has_state(monkeypatch):
    """On a device each look is a wait."""
    model, looks = Network(), []
    optimizer = sf.optim.AdamW(model.parameters(), in_backward=True)
    monkeypatch.setattr(spent, "TORCH", AwayFromHost())
    monkeypatch.setattr(spent, "compress", lambda chosen, flags: looks.append(len(chosen)) or chosen)
    for seed, expected in ((1, 2), (2, 0), (3, 1), (3, 0)):
        looks.clear()
        model(seed).backward()
        assert sum(looks) == expected
        optimizer.step()


@pytest.mark.parametrize("keywords", [{"in_backward": True}, {"grad_dtype": "int8"}], ids=list)
def test_lazy_modules_are_hooked_at_the_first_step(keywords):
    model = nn.LazyLinear(8)
    optimizer = sf.optim.SGD(model.parameters(), **keywords)
    for step in range(2):
        model(torch.ones(64)).sum().backward()
        assert is_taken(model.weight) == (step == 1)
        optimizer.step()


def test_a_gradient_set_by_hand_after_backward_raises():
    model, optimizer = begun()
    model.last.weight.grad = torch.ones(70, 70)
    with pytest.raises(RuntimeError, match="second gradient"):
        optimizer.step()


def test_an_exception_halfway_through_backward_leaves_the_ordinary_step():
    results = []
    for in_backward in (True, False):
        model = Network()
        optimizer = sf.optim.AdamW(model.parameters(), in_backward=in_backward)
        hook = model.rare.register_full_backward_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model(0).backward()
        hook.remove()
        optimizer.step()
        results.append(snapshot(optimizer))
    assert_same(*results)


@sf.rule()
def normalized(param, grad, state, *, lr=0.1):
    return param - lr * grad / sf.sqrt(sf.total(grad * grad))


@pytest.mark.parametrize(
    "make",
    [
        lambda p, **k: sf.optim.AdamW(p, max_grad_norm=1.0, **k),
        lambda p, **k: sf.optim.AdamW(p, skip_nonfinite=True, **k),
        lambda p, **k: paddle.Adam(0.1, parameters=p, grad_clip=paddle.ClipGradByGlobalNorm(0.1), **k),
        sf.optim.from_rule(normalized),
    ],
)
def test_what_needs_all_gradients_is_refused_without_offload(make):
    with pytest.raises(ValueError, match="offload='cpu'"):
        make(list(Network().parameters()), in_backward=True)
    assert_ordinary(make, offload="cpu")


def test_other_refusals():
    _, optimizer = begun()
    with pytest.raises(ValueError, match="in_backward"):
        optimizer.max_grad_norm = 1.0
    with pytest.raises(ValueError, match="in_backward"):
        sf.distributed.AdaSum(optimizer)
    with pytest.raises(ValueError, match="in_backward"):
        sf.Stepper(sf.rules.sgd, [torch.ones(1)], in_backward=True)
    model, optimizer = begun(ema_decay=0.5)
    optimizer.step()
    with optimizer.averaged(), pytest.raises(RuntimeError, match="averaged"):
        model(0).backward()


def test_a_dropped_optimizer_lets_go_and_a_newer_one_takes_over():
    model, old = begun()
    old.step()
    new = sf.optim.SGD(model.parameters(), lr=0.0, in_backward=True)
    before = copy.deepcopy(model.state_dict())
    model(0).backward()
    with pytest.raises(RuntimeError, match="optimizer with in_backward=True"):
        old.step()
    gc.disable()
    try:
        del old, new
        model(0).backward()
    finally:
        gc.enable()
    assert not is_taken(model.last.weight)
    assert_same(model.state_dict(), before)


def test_a_copy_and_a_thawed_weight_step_in_backward_too():
    model = Network()
    model.last.requires_grad_(False)
    model, optimizer = copy.deepcopy((model, sf.optim.SGD(model.parameters(), in_backward=True)))
    model.last.requires_grad_(True)
    for step in range(2):
        start = model.last.weight.clone()
        model(step).backward()
        assert is_taken(model.first.weight) and is_taken(model.last.weight) == (step == 1)
        optimizer.step()
        assert not torch.equal(start, model.last.weight)


def test_paddles_minimize_and_a_closure():
    results = []
    for in_backward in (True, False):
        model = Network()
        optimizer = paddle.Adam(0.1, parameters=model.parameters(), in_backward=in_backward)
        optimizer.minimize(model(0))
        (loss := model(1)).backward()
        optimizer.minimize(loss)
        optimizer.zero_grad()
        optimizer.step(lambda model=model: model(2).backward())
        results.append(snapshot(optimizer))
    assert_same(*results)


def test_sparse_gradients():
    results = []
    for in_backward in (True, False):
        torch.manual_seed(0)
        table = nn.Embedding(9, 4, sparse=True)
        optimizer = sf.optim.SparseAdam(table.parameters(), in_backward=in_backward)
        table(torch.tensor([1, 1, 4])).square().sum().backward()
        norm = table.weight.grad.to_dense().norm()
        optimizer.step()
        assert not in_backward or optimizer.grad_norm == pytest.approx(float(norm))
        results.append(snapshot(optimizer))
    assert_same(*results)


@pytest.mark.parametrize("keywords", [{}, {"loss_scale": 8.0, "max_grad_norm": 3.0}])
def test_max_tensor_norm_clips_each_gradient_by_its_own_norm(keywords):
    params = [torch.zeros(40, 3), torch.zeros(5), torch.zeros(7)]
    groups = [{"params": params[:2]}, {"params": params[2:], "max_tensor_norm": 0.25}]
    optimizer = sf.optim.SGD(groups, lr=1.0, max_tensor_norm=2.0, **keywords)
    oracles = [torch.zeros_like(param) for param in params]
    for index, (param, oracle) in enumerate(zip(params, oracles)):
        oracle.grad = random(param.shape, index) * (0.1 if index == 1 else 1)
        param.grad = oracle.grad * keywords.get("loss_scale", 1)
    optimizer.step()
    nn.utils.clip_grad_norm_(oracles, keywords.get("max_grad_norm", torch.inf))
    for param, oracle, limit in zip(params, oracles, (2.0, 2.0, 0.25)):
        nn.utils.clip_grad_norm_(oracle, limit)
        torch.testing.assert_close(param, -oracle.grad)


def test_a_later_ordinary_optimizer_gets_the_gradients_or_raises():
    model, old = begun()
    with pytest.raises(RuntimeError, match="another optimizer"):
        torch.optim.SGD(model.parameters()).step()
    old.step()
    ours, start = sf.optim.SGD(model.parameters(), lr=1.0), model.last.weight.clone()
    model(0).backward()
    ours.step()
    assert_same(model.last.weight, start - model.last.weight.grad)


@pytest.mark.parametrize(
    "use",
    [
        lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1e-4),
        lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1e-4, foreach=True),
        lambda model: nn.utils.clip_grad_norm_(model.parameters(), math.inf, norm_type=1),
        lambda model: nn.utils.clip_grad_value_(model.parameters(), 1.0),
        lambda model: model.last.weight.grad.data.add_(model.last.weight.data),
        lambda model: model.last.weight.grad.double().sum(),
        lambda model: model.last.weight.grad.cpu().numpy(),
        lambda model: model.last.weight.grad[0],
        lambda model: copy.deepcopy(model.last.weight.grad),
        lambda model: model.last.weight.grad.apply_(abs),
    ],
)
def test_any_other_use_of_a_spent_gradient_raises(use):
    model, optimizer = begun()
    with pytest.raises(RuntimeError, match="grad_dtype"):
        use(model)
    optimizer.step()


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_raises(fused):
    model, scaler = Network(), torch.amp.GradScaler("cpu")
    optimizer = sf.optim.AdamW(model.parameters(), in_backward=True, fused=fused)
    scaler.scale(model(0)).backward()
    with pytest.raises(RuntimeError, match=r"GradScaler.*grad_dtype"):
        scaler.step(optimizer)


def test_the_norm_is_real():
    control = Network()
    (4 * control(1) + 4 * control(0) + 4 * control(1)).backward()
    model = Network()
    optimizer = sf.optim.AdamW(model.parameters(), in_backward=True, loss_scale=4.0)
    with optimizer.accumulating():
        (4 * model(1) + 4 * model(0)).backward()
    (4 * model(1)).backward()  # which leaves one weight out
    expected = nn.utils.clip_grad_norm_(control.parameters(), math.inf)
    for foreach in (False, True):
        torch.testing.assert_close(
            nn.utils.clip_grad_norm_(model.parameters(), math.inf, foreach=foreach), expected
        )
    optimizer.step()
    torch.testing.assert_close(optimizer.grad_norm, expected / 4)
    for own, other in zip(model.double().parameters(), control.parameters()):
        torch.testing.assert_close(own.grad.data.float().norm(2), other.grad.norm())
        assert own.grad.isfinite().all() and not torch.isnan(own.grad).any() and "spent" in repr(own.grad)


@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "Muon", "on a device"])
@pytest.mark.parametrize("ending", ["step", "zero_grad", "the model's zero_grad"])
def test_a_tensor_whose_gradient_is_not_finite_is_skipped_and_named(name, ending, monkeypatch):
    make = getattr(sf.optim, name, sf.optim.AdamW)
    results = []
    for in_backward in (True, False):
        model = Network()
        optimizer = make(model.named_parameters(), in_backward=in_backward)
        for step in range(3):
            hook = model.last.weight.register_hook(lambda grad, step=step: grad / (step != 1))
            if step == 1 and name == "on a device":  # where the host does not look
                monkeypatch.setattr(spent, "compress", lambda chosen, _: chosen)
            model(step).backward()
            hook.remove()
            assert torch.isfinite(model.last.weight.grad).all() == (step != 1)
            if step == 1 and not in_backward:
                model.last.weight.grad = None
            if step != 1 or not in_backward or ending == "step":
                optimizer.step()
            (model if ending == "the model's zero_grad" else optimizer).zero_grad()
            if in_backward and ending != "the model's zero_grad":
                assert optimizer.nonfinite == (["last.weight"] if step == 1 else []) and not optimizer.skipped
        assert optimizer.skipped_steps == in_backward
        results.append(snapshot(optimizer))
    assert_same(*results)


def test_a_nan_batch_leaves_no_trace():
    model = Network()
    optimizer = sf.optim.SOAP(model.parameters(), in_backward=True)
    (model(0) * math.nan).backward()
    optimizer.step()
    assert optimizer.skipped and not optimizer.state and optimizer.param_groups[0]["step"] == 0
    assert_same(model.state_dict(), Network().state_dict())


@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("then", ["backward", "step"])
def test_applied_gradients_cannot_be_discarded_through_the_model(set_to_none, then):
    model, optimizer = begun()
    model.zero_grad(set_to_none)
    with pytest.raises(RuntimeError, match=r"between backward\(\) and step\(\)"):
        model(1).backward() if then == "backward" else optimizer.step()


def counts(optimizer):
    return [int(optimizer.state[param].get("step", 0)) for param in optimizer.param_groups[0]["params"]]


@pytest.mark.parametrize("ending", ["step", "zero_grad"])
def test_after_ctrl_c_a_checkpoint_is_saved_and_no_gradient_is_applied_twice(ending, monkeypatch, request):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    model, optimizer = begun()
    optimizer.state_dict()  # as on SIGTERM, when every weight has been updated
    optimizer.step()
    apply = optimizer._updater.apply
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(optimizer._updater, "apply", lambda *a: (signal.raise_signal(signal.SIGINT), apply(*a)))
        model(0).backward()
    with pytest.warns(UserWarning, match="cut short"):
        saved = optimizer.state_dict()
    assert [int(state["step"]) for _, state in sorted(saved["state"].items())] == [1, 1, 2]
    getattr(optimizer, ending)()
    assert counts(optimizer) == [1, 2 if ending == "step" else 1, 2]
    optimizer.zero_grad()
    model(0).backward()
    optimizer.step()
    assert counts(optimizer) == [2, 3 if ending == "step" else 2, 3]


def test_swapped_parameters_are_hooked_again_with_a_word():
    model = Network()
    optimizer = sf.optim.AdamW(model.parameters(), in_backward=True)
    torch.utils.swap_tensors(model.last.weight, nn.Parameter(model.last.weight.detach().clone()))
    model(0).backward()
    with pytest.raises(RuntimeError, match="swap_tensors"):
        optimizer.step()
    optimizer.step()
    assert counts(optimizer) == [1, 1, 1]
    model(0).backward()
    assert is_taken(model.last.weight)
