"""A fused model is the model's own program: its hooks, edits, state, checkpoints and copies."""

import copy
import gc
import inspect
import pickle
import random
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from support.blocks import WIDTH, Habit, both_ways, captured, checked, regions, sample
from support.models import assert_alike, tiny, twins
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import stepfuse as sf


@pytest.fixture(autouse=True)
def _captured():
    with captured():
        yield


def gate(m, x):
    return m.second(m.act(m.first(x)) * x)


def centred(m, x):
    return torch.tanh((x - m.shift) * m.weight)


def overwrites_its_input(m, x):
    x = m.first(x)
    x += m.second(torch.tanh(x - x.mean(-1, keepdim=True)))
    return x


def overwrites_a_buffer(m, x):
    y = centred(m, x)
    m.shift.data.mul_(0.5)
    return y * (m.shift + 1)


def has_no_gradient_in_part(m, x):
    y = x * m.weight + 1
    with torch.no_grad():
        scale = torch.tanh(y * 2)
    return y * scale


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


def hooks_a_tensor(m, x):
    y = m.act(m.first(x))
    y.register_hook(torch.neg)
    return y * x


@pytest.mark.parametrize(
    ("function", "is_whole"),
    [
        (overwrites_its_input, True),
        (overwrites_a_buffer, True),
        (has_no_gradient_in_part, True),
        (hooks_a_tensor, False),
        (lambda m, x: Reversed.apply(gate(m, x)), False),
        (lambda m, x: gate(m, x) if x.sum() > 0 else -gate(m, x), False),
    ],
)
def test_hand_written_habits(function, is_whole):
    _, report = checked(function)
    assert ("" in [entry.name for entry in report.fused]) == is_whole
    assert is_whole or "act" in [entry.name for entry in report.fused]


def test_a_buffer_can_be_updated_before_backward():
    found = []
    for model in twins(Habit(centred)):
        loss = model(sample()).sum()
        model.shift.add_(1)
        found.append(torch.autograd.grad(loss, model.weight))
    assert_close(*found)


def test_a_value_that_is_kept_gets_its_whole_gradient():
    def keeps(m, x):
        m.kept = m.act(m.first(x) * 2)
        return m.second(m.kept * x)

    assert_close(*(torch.autograd.grad(model(sample()).sum(), model.kept) for model in twins(Habit(keeps))))


def test_forward_runs_once_a_call_and_fusing_draws_no_numbers():
    def counts(m, x):
        m.calls += 1
        return torch.tanh(x * m.calls * random.random())

    models, before = twins(Habit(counts)), torch.get_rng_state()
    sf.nn.fuse(nn.Dropout())
    assert torch.equal(torch.get_rng_state(), before)
    found = []
    for model in models:
        model.calls = 0
        random.seed(0)
        found.append([model(sample()) for _ in range(5)] + [model.calls])
    assert_close(*found)


@pytest.mark.parametrize("name", ["", "act"])
def test_a_hook_that_is_added_late_runs_until_it_is_removed(name):
    found = []
    for model in twins(Habit(gate)):
        module, seen = model.get_submodule(name), {}
        seen["before"] = both_ways(model, sample())["input"]
        with (
            module.register_forward_hook(lambda _, __, output: 2 * output),
            module.register_full_backward_hook(lambda _, __, grads, seen=seen: seen.update(grad=grads[0])),
        ):
            seen.update(both_ways(model, sample()))
        found.append({**seen, "after": both_ways(model, sample())["input"]})
        assert "forward" not in vars(model)
    assert_alike(*found)


def test_late_edits_count():
    models = twins(Habit(gate))

    def compare():
        assert_alike(*(both_ways(model, sample()) for model in models))

    compare()
    with mock.patch.object(nn.SiLU, "forward", lambda self, x: x.cos()):
        compare()
    for model in models:
        model.act.forward = torch.sin
        model.first.requires_grad_(False)
    compare()


def noisy(m, x):
    return m.second(functional.dropout(m.act(m.first(x)), 0.5))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_changes_nothing_from_outside_or_inside(reentrant):
    def seeded(model):
        torch.manual_seed(1)
        return both_ways(model, sample())

    model = twins(Habit(noisy))[0]
    expected = seeded(model)
    outer = Habit(lambda _, x: checkpoint(model, x, use_reentrant=reentrant))
    model.zero_grad()
    assert_close(seeded(outer)["input"], expected["input"])
    model.function = lambda m, x: checkpoint(noisy, m, x, use_reentrant=reentrant)
    assert_alike(seeded(model), expected)


@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize("watcher", ["hook", "counter"])
def test_a_checkpoints_two_runs_agree_though_only_one_is_watched(watcher, when):
    def gradient(model):
        def during(stage):
            if stage != when:
                return torch.enable_grad()
            if watcher == "counter":
                return FlopCounterMode(display=False)
            return model.act.register_forward_hook(lambda *_: None)

        x = sample().requires_grad_()
        with during("forward"):
            loss = checkpoint(model, x, use_reentrant=False).square().sum()
        with during("backward"):
            loss.backward()
        return x.grad

    assert_close(*map(gradient, twins(Habit(gate))))


def test_a_flop_counter_sees_every_product():
    counts = []
    for model in twins(Habit(gate)):
        with FlopCounterMode(display=False) as counter:
            both_ways(model, sample())
        counts.append(counter.get_flop_counts())
    assert counts[0] == counts[1]


def test_parameters_names_and_tying_stay_and_unfuse_leaves_no_trace():
    model = tiny("gpt2")

    def looks():
        params = [(name, id(param)) for name, param in model.named_parameters(remove_duplicate=False)]
        return params, list(model.state_dict()), repr(model), inspect.signature(model.forward)

    before, attributes = looks(), [set(vars(module)) for module in model.modules()]
    sf.nn.fuse(model)
    sf.nn.fuse(model)
    assert looks() == before
    sf.nn.unfuse(model)
    assert [set(vars(module)) for module in model.modules()] == attributes


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_fused_and_independent(clone):
    fused, plain = twins(Habit(gate))
    twin = clone(fused)
    nn.init.zeros_(fused.first.weight)
    assert regions(twin(sample())) == 1
    assert_close(twin(sample()), plain(sample()))


def test_a_shallow_copy_and_a_replica_use_their_own_attributes():
    fused = twins(Habit(gate))[0]
    twins_of_it = copy.copy(fused), fused._replicate_for_data_parallel()
    del fused
    for twin in twins_of_it:
        twin.function = lambda _, x: -x
        assert torch.equal(copy.deepcopy(twin)(sample()), -sample())


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
def test_a_model_that_was_pickled_while_fused_loads(release):
    model = torch.load(Path(__file__).parents[1] / "data" / f"fused_model_{release}.pt", weights_only=False)
    expected = functional.linear(functional.rms_norm(sample(), [WIDTH]), model[1].weight, model[1].bias)
    assert list(inspect.signature(model.forward).parameters) == ["input"]
    assert_close(model(sample()), expected)
    assert regions(model(sample())) == 1
    sf.nn.unfuse(model)
    assert set(vars(model)) == set(vars(nn.Sequential()))


def test_del_frees_a_model_that_has_run():
    model = Habit(gate)
    report = sf.nn.fuse(model)
    both_ways(model, sample())
    gc.collect()
    both_ways(model, sample())
    weight = weakref.ref(model.first.weight)
    del model
    assert weight() is None and str(report)


def test_dynamo_is_as_it_was_for_others():
    before = torch._dynamo.config.get_config_copy()
    checked(gate)
    assert torch._dynamo.config.get_config_copy() == before


def test_a_wrong_call_raises_torchs_error_and_is_forgotten():
    fused = twins(Habit(gate))[0]
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fused(torch.ones(3, 5, 7))
    assert regions(fused(sample())) == 1


def test_a_loop_over_time_is_not_unrolled():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.RMSNorm(WIDTH)

        def forward(self, x):
            x, state = self.norm(x), 0
            for step in range(x.shape[1]):
                state = torch.tanh(state + x[:, step])
            return state

    model = Recurrent()
    report = sf.nn.fuse(model)
    assert regions(model(sample())) == 1 and "loops" in report.left[0].note


def test_torchs_own_modules():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0.0, activation="gelu", batch_first=True)
    layers = nn.LazyLinear(WIDTH), nn.ReLU(inplace=True), nn.RMSNorm(WIDTH), nn.Softmax(-1), nn.BatchNorm1d(5)
    found = []
    for model in twins(nn.Sequential(layer, nn.Sequential(*layers))):
        torch.manual_seed(0)
        found.append({**both_ways(model, sample()), **dict(model.named_buffers())})
    assert_alike(*found, 1e-4)


@pytest.mark.parametrize("how", ["compile", "broken graph", "export", "fx", "trace", "script", "func"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")
def test_tracers_see_the_model(how):
    middle = Habit(lambda m, x: (torch._dynamo.graph_break(), m.act(x))[1])
    inner = middle if how == "broken graph" else nn.LayerNorm(WIDTH)
    fused, plain = twins(nn.Sequential(nn.Linear(WIDTH, WIDTH), inner, nn.GELU("tanh"), nn.RMSNorm(WIDTH)))
    x = sample()
    traced = {
        "compile": lambda: torch.compile(fused, backend="aot_eager", fullgraph=True),
        "broken graph": lambda: torch.compile(fused, backend="aot_eager"),
        "export": lambda: torch.export.export(fused, (x,)).module(),
        "fx": lambda: torch.fx.symbolic_trace(fused),
        "trace": lambda: torch.jit.trace(fused, x),
        "script": lambda: torch.jit.script(fused),
        "func": lambda: lambda y: torch.func.vjp(fused, y)[0],
    }[how]()
    assert_close(traced(2 * x), plain(2 * x))


def test_only_a_module_can_be_fused():
    with pytest.raises(TypeError, match="model is a function"):
        sf.nn.fuse(both_ways)
