"""Kernels write through raw pointers. Whatever changes between steps gives a right result or an error."""

import gc
import weakref

import pytest
import torch
from support.optimizers import (
    ADAMW,
    BY_NAME,
    assert_near,
    assert_same,
    parameters,
    random,
    set_grads,
    train,
    trained,
)
from torch.testing._internal.two_tensor import TwoTensor

import stepfuse as sf
from stepfuse.bridge.tensors import fingerprints

SHAPES = [(20,), (6, 6)]


@pytest.fixture(autouse=True, params=["native", "python"])
def _each_fingerprints(request, monkeypatch):
    assert fingerprints.is_native(), (
        "torch's layout or its C functions changed: see bridge/tensors/fingerprints.py"
    )
    if request.param == "python":
        monkeypatch.setattr(fingerprints, "_native_record", lambda: None)


def replace_state(param, optimizer, name, change):
    optimizer.state[param][name] = change(optimizer.state[param][name])


HARMLESS = {
    "clone": lambda p, o: setattr(p, "data", p.data.clone()),
    "transpose": lambda p, o: setattr(p, "data", p.data.t()),
    "transpose in place": lambda p, o: p.data.copy_(p.data.t().clone()),
    "state replaced": lambda p, o: replace_state(p, o, "exp_avg", lambda t: t * 2),
    "state transposed": lambda p, o: replace_state(p, o, "exp_avg", torch.t),
    "step replaced": lambda p, o: replace_state(p, o, "step", lambda t: t + 5),
    "step filled": lambda p, o: o.state[p]["step"].fill_(1),
    "state deleted": lambda p, o: o.state.pop(p),
    "state cleared": lambda p, o: o.state[p].clear(),
    "state shared": lambda p, o: o.state[p]["exp_avg"].share_memory_(),
    "parameters reordered": lambda p, o: o.param_groups[0]["params"].reverse(),
}


@pytest.mark.parametrize("change", HARMLESS.values(), ids=HARMLESS)
def test_moved_memory_is_followed(change):
    results = []
    for make, dtype in ((ADAMW.ours, torch.float32), (ADAMW.oracle, torch.float64)):
        params = parameters(SHAPES, dtype)
        optimizer = make(params)
        train(optimizer, params, 3)
        change(params[1], optimizer)
        results.append(train(optimizer, params, range(3, 6)))
    assert_near(*results)


def test_nothing_is_written_through_an_old_pointer():
    params = parameters(SHAPES)
    optimizer = ADAMW.ours(params)
    train(optimizer, params, 3)
    old = params[0].data
    kept = old.clone()
    params[0].data = old.double()
    train(optimizer, params, range(3, 6))
    assert_same(old, kept)
    assert_near(params, trained(ADAMW.oracle, SHAPES, 6, torch.float64))


def shrink_in_place(tensor):
    tensor.untyped_storage().resize_(0)
    tensor.untyped_storage().resize_(tensor.nbytes - 4)


HARMFUL = {
    "storage freed": lambda p, o: p.untyped_storage().resize_(0),
    "storage shrunk": lambda p, o: shrink_in_place(p),
    "gradient freed": lambda p, o: p.grad.untyped_storage().resize_(0),
    "gradient shrunk": lambda p, o: shrink_in_place(p.grad),
    "state freed": lambda p, o: o.state[p]["exp_avg"].untyped_storage().resize_(0),
    "reshaped": lambda p, o: setattr(p, "data", p.data.view(4, 9)),
    "shortened": lambda p, o: setattr(p, "data", p.data[:3]),
    "gradient shortened": lambda p, o: setattr(p.grad, "data", p.grad.data[:3]),
    "integer gradient": lambda p, o: setattr(p.grad, "data", p.grad.data.view(torch.int32)),
    "expanded": lambda p, o: setattr(p, "data", p.data[:1].expand(6, 6)),
    "negated state": lambda p, o: replace_state(p, o, "exp_avg", torch._neg_view),
    "short state": lambda p, o: replace_state(p, o, "exp_avg", lambda t: t[:2]),
    "integer state": lambda p, o: replace_state(p, o, "exp_avg", lambda t: t.view(torch.int32)),
    "meta state": lambda p, o: replace_state(p, o, "exp_avg", lambda t: t.to("meta")),
    "sparse state": lambda p, o: replace_state(p, o, "exp_avg", lambda t: t.to_sparse()),
    "wrapped state": lambda p, o: replace_state(p, o, "exp_avg", lambda t: TwoTensor(t, t)),
    "list as state": lambda p, o: replace_state(p, o, "exp_avg", lambda t: t.tolist()),
    "aliased state": lambda p, o: replace_state(p, o, "exp_avg", lambda t: o.state[p]["exp_avg_sq"]),
    "long step": lambda p, o: replace_state(p, o, "step", lambda t: torch.ones(2)),
    "wrapped gradient": lambda p, o: setattr(p, "grad", TwoTensor(p.grad, p.grad)),
}


@pytest.mark.parametrize("change", HARMFUL.values(), ids=HARMFUL)
def test_a_bad_tensor_stops_the_step_before_any_write(change):
    params = parameters(SHAPES)
    optimizer = ADAMW.ours(params)
    train(optimizer, params, 3)
    change(params[1], optimizer)
    for _ in range(2):
        with pytest.raises((TypeError, ValueError), match="parameter 1"):
            optimizer.step()
    assert_same(params[0], trained(ADAMW.ours, SHAPES, 3)[0])
    assert optimizer.state[params[0]]["step"] == 3


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(3, device="meta"),
        lambda: torch.ones(3, dtype=torch.int32),
        lambda: torch.ones(3, dtype=torch.float8_e4m3fn),
        lambda: torch.ones(3)._neg_view(),
        lambda: torch.ones(3, dtype=torch.complex64).conj(),
        lambda: TwoTensor(torch.ones(3), torch.ones(3)),
    ],
)
def test_a_wrong_parameter_leaves_no_state_behind(make):
    good, bad = random((3,), 0), make()
    good.grad, bad.grad = torch.ones(3), make()
    optimizer = sf.optim.SGD([good, bad], momentum=0.9)
    with pytest.raises((TypeError, ValueError), match="parameter 1"):
        optimizer.step()
    assert torch.equal(good, random((3,), 0)) and not optimizer.state


def test_a_negated_gradient_view_is_read_as_its_values():
    params = parameters(SHAPES)
    optimizer = ADAMW.ours(params)
    for step in range(5):
        set_grads(params, step)
        if step == 3:
            params[0].grad = (-params[0].grad)._neg_view()
        optimizer.step()
    assert_same(params, trained(ADAMW.ours, SHAPES, 5))


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("views", [lambda t: [t, t], lambda t: [t[:3], t[2:]], lambda t: [t, t.t()]])
def test_parameters_that_share_memory_are_refused(views):
    whole = random((4, 4), 0)
    params = views(whole)
    with pytest.raises(ValueError, match="share memory"):
        train(sf.optim.SGD(params), params, 1)
    assert_same(whole, random((4, 4), 0))


def test_interleaved_parameters_are_not_aliases():
    whole = torch.stack([random((20,), 0), random((20,), 1)], dim=1)
    params = list(whole.unbind(1))
    train(ADAMW.ours(params), params, 4)
    assert_same(params, [p.detach() for p in trained(ADAMW.ours, [(20,), (20,)], 4)])


@pytest.mark.parametrize("warm_steps", [0, 3])
def test_a_gradient_inside_another_parameter_is_read_before_the_update(warm_steps):
    a, b = params = [random((99,), seed) for seed in range(2)]
    optimizer = sf.optim.SGD(params, lr=0.5)
    train(optimizer, params, warm_steps)
    expected = [a - 0.5 * b, b - 0.5 * a]
    a.grad, b.grad = b.detach(), a.detach()
    optimizer.step()
    assert_same(params, expected)


@pytest.mark.parametrize("name", ["AdamW", "Adafactor"])
def test_dropped_tensors_are_freed_at_once(name):
    params = parameters(SHAPES)
    optimizer = BY_NAME[name].ours(params, max_grad_norm=1.0)
    gc.disable()
    try:
        train(optimizer, params, 3)
        dropped = [weakref.ref(tensor) for tensor in (params[1].grad, *optimizer.state[params[1]].values())]
        optimizer.zero_grad()
        optimizer.state.clear()
        assert not any(reference() is not None for reference in dropped)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "keywords", [{}, {"master_weights": True, "state_dtype": torch.int8, "max_grad_norm": 1.0}]
)
def test_a_warm_step_allocates_nothing_of_a_tensors_size(keywords):
    params = parameters([(300, 300)], torch.bfloat16)
    optimizer = BY_NAME["LAMB"].ours(params, **keywords)
    train(optimizer, params, 2)
    params[0].grad = params[0].grad.t()
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    assert sum(max(0, event.self_cpu_memory_usage) for event in profile.events()) < 1000


def test_a_replaced_array_of_another_library_is_not_written_again():
    params = parameters(SHAPES[:1])
    optimizer = ADAMW.ours(params)
    train(optimizer, params, 1)
    state = optimizer.state[params[0]]
    old = state["exp_avg"] = state["exp_avg"].numpy()
    train(optimizer, params, range(1, 4))
    kept, state["exp_avg"] = old.copy(), old.copy()
    assert_same(train(optimizer, params, range(4, 6)), trained(ADAMW.ours, SHAPES[:1], 6))
    assert (old == kept).all()


@pytest.mark.parametrize("state_dtype", [torch.float32, torch.int8])
def test_state_with_more_rows_than_its_table_is_converted_before_a_kernel_sees_it(state_dtype):
    """The saved state is narrower than the step's, so a kernel that took it as it was would overrun it."""

    def stepped(capacity, saved=None, **keywords):
        table = sf.nn.HashEmbedding(64, initializer="zeros", capacity=capacity)
        optimizer = sf.optim.SGD(table.parameters(), lr=1.0, momentum=0.5, **keywords)
        if saved is not None:
            optimizer.load_state_dict(saved)
        table(torch.arange(4)).sum().backward()
        optimizer.step()
        return table, optimizer

    saved = stepped(64, state_dtype=torch.bfloat16)[1].state_dict()
    table, optimizer = stepped(4, saved, state_dtype=state_dtype)
    assert_near(table.get(torch.arange(4)), torch.full((4, 64), -1.5))
    assert optimizer.state_of(table.weight)["momentum_buffer"].shape == table.weight.shape
