"""The step under torch.compile: one graph, compiled once, with the eager step's bits."""

import sys

import pytest
import torch
from support.optimizers import ADAMW, assert_same, each, parameters, set_grads, snapshot
from torch._dynamo.comptime import ComptimeContext
from torch._dynamo.testing import CompileCounterWithBackend

import stepfuse as sf


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def eager_and_compiled(
    make, body, backend="aot_eager", fullgraph=True, shapes=ADAMW.shapes, dtype=torch.float32
):
    """Runs `body(optimizer, params)` both ways under a scheduler, and returns the number of graphs."""
    counter, results = CompileCounterWithBackend(backend), []
    for compiled in (False, True):
        params = parameters(shapes, dtype)
        optimizer = make(params)
        cycles = bool({"betas", "momentum"} & optimizer.defaults.keys())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9, cycle_momentum=cycles)
        run = torch.compile(body, backend=counter, fullgraph=fullgraph) if compiled else body
        for step in range(5):
            set_grads(params, step)
            run(optimizer, params)
            scheduler.step()
        results.append((snapshot(optimizer), [param.grad for param in params]))
    assert_same(*results)
    return counter.frame_count


def step_and_clear(optimizer, params):
    optimizer.step()
    optimizer.zero_grad()


@each()
@pytest.mark.filterwarnings("error:.*lr_scheduler.step", "error:Seems like")
def test_every_optimizer_compiles_once(case):
    def make(params):
        return case.ours(params, master_weights=True, max_grad_norm=2.0)

    assert eager_and_compiled(make, step_and_clear, shapes=case.shapes, dtype=torch.bfloat16) == 1


def test_tensor_rates_and_betas_compile_once():
    def make(params):
        return ADAMW.ours(params, lr=torch.tensor(0.1), betas=(torch.tensor(0.8), torch.tensor(0.9)))

    def body(optimizer, params):
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    assert eager_and_compiled(make, body) == 1


def whole_step(optimizer, params):
    optimizer.zero_grad()
    sum((param * param).sum() for param in params[:-1]).backward()
    optimizer.step()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_forward_backward_and_update_are_one_graph(backend):
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        assert eager_and_compiled(ADAMW.ours, whole_step, backend) == 1


@pytest.mark.parametrize("tensor", [False, True])
def test_a_rate_set_inside_the_compiled_function_applies_to_that_step(tensor):
    def body(optimizer, params):
        if tensor:
            optimizer.param_groups[0]["lr"].fill_(0.7)
        else:
            optimizer.param_groups[0]["lr"] = 0.7
        optimizer.step()

    rate = (lambda: torch.tensor(0.1)) if tensor else (lambda: 0.1)
    eager_and_compiled(lambda params: ADAMW.ours(params, lr=rate()), body, fullgraph=False)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo cannot set an optimizer's attributes")
def test_the_norm_and_a_scalers_verdict_cross_the_graph():
    def body(optimizer, params):
        optimizer.grad_scale, optimizer.found_inf = torch.tensor(4.0), (params[1].grad[0] > 0).float()
        optimizer.step()
        del optimizer.grad_scale, optimizer.found_inf
        params[0].grad = params[0].grad * optimizer.grad_norm

    eager_and_compiled(
        lambda params: ADAMW.ours(params, fused=True, max_grad_norm=1.0), body, fullgraph=False
    )


def test_sparse_gradients_run_outside_the_graph():
    layer = torch.nn.Embedding.from_pretrained(torch.zeros(4, 2), freeze=False, sparse=True)
    optimizer = sf.optim.SGD(layer.parameters(), lr=1.0, lazy=True)
    layer(torch.tensor([1, 1])).sum().backward()
    torch.compile(step_and_clear, backend="aot_eager")(optimizer, [])
    assert layer.weight[:, 0].tolist() == [0, -2, 0, 0]


def test_a_group_added_later_is_stepped():
    a, b = params = [torch.zeros(2), torch.zeros(3)]
    optimizer = sf.optim.SGD([a], lr=1.0)
    step = torch.compile(optimizer.step, backend="aot_eager", fullgraph=True)
    a.grad, b.grad = torch.ones(2), torch.ones(3)
    step()
    optimizer.add_param_group({"params": [b]})
    step()
    assert [param[0] for param in params] == [-2, -1]


@pytest.mark.parametrize("swapped", ["tensor", "list", "groups"])
def test_a_compiled_step_follows_swapped_parameters(swapped):
    old, new = torch.zeros(2), torch.zeros(2)
    optimizer = sf.optim.SGD([old], lr=1.0)
    step = torch.compile(step_and_clear, backend="aot_eager", fullgraph=True)
    for swaps in (False, True):
        old.grad, new.grad = torch.ones(2), torch.full((2,), 3.0)
        if swaps and swapped == "groups":
            optimizer.param_groups = [{**optimizer.param_groups[0], "params": [new]}]
        elif swaps and swapped == "tensor":
            optimizer.param_groups[0]["params"][0] = new
        elif swaps:
            optimizer.param_groups[0]["params"] = [new]
        step(optimizer, [])
    assert (old.tolist(), new.tolist(), new.grad) == ([-1, -1], [-3, -3], None)


def test_loading_a_checkpoint_compiles_nothing_again():
    counter, params = CompileCounterWithBackend("aot_eager"), parameters(ADAMW.shapes)
    optimizer = ADAMW.ours(params)
    step = torch.compile(step_and_clear, backend=counter, fullgraph=True)
    for count in range(3):
        set_grads(params, count)
        step(optimizer, params)
        optimizer.load_state_dict(optimizer.state_dict())
    assert (counter.frame_count, optimizer.state[params[0]]["step"]) == (1, 3)


@pytest.mark.parametrize("lacks", ["a module", "a method"])
def test_without_dynamos_private_names_the_step_ends_the_graph(monkeypatch, lacks):
    if lacks == "a module":
        torch.compile(torch.neg, backend="eager")(torch.ones(1))  # Dynamo itself imports the module once
        monkeypatch.setitem(sys.modules, "torch._dynamo.comptime", None)
    else:
        monkeypatch.delattr(ComptimeContext, "_i_will_not_complain_if_bc_breaks_InstructionTranslator")

    def body(optimizer, params):
        optimizer.param_groups[0]["weight_decay"] = 0.7
        step_and_clear(optimizer, params)

    eager_and_compiled(ADAMW.ours, body, fullgraph=False)
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported):
        eager_and_compiled(ADAMW.ours, step_and_clear, fullgraph=True)


@pytest.mark.parametrize("before", [False, True])
def test_state_edited_inside_the_compiled_function_is_not_lost(before):
    def damp(optimizer):
        for state in optimizer.state.values():
            state["exp_avg"].mul_(0.125)

    def body(optimizer, params):
        if before:
            damp(optimizer)
        optimizer.step()
        if not before:
            damp(optimizer)

    eager_and_compiled(ADAMW.ours, body, fullgraph=False)
