"""A fused model is the model's own program: its hooks, edits, state, checkpoints and copies."""

import copy
import functools
import gc
import inspect
import os
import pickle
import random
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from support.blocks import WIDTH, Habit, both_ways, captured, checked, regions, sample
from support.models import assert_alike, gradients, tiny, twins
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import stepfuse as sf
from stepfuse.nn.fusion import operators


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


def test_what_torch_does_not_save_can_be_updated_before_backward():
    found = []
    for model in twins(Habit(lambda m, x: centred(m, 2 * x + m.bias))):
        x = sample().requires_grad_()
        loss = model(x).sum()
        for tensor in (model.shift, model.bias, x):
            tensor.detach().add_(1)
        found.append(torch.autograd.grad(loss, (model.weight, x)))
    assert_close(*found)


def test_heads_on_a_frozen_trunk_each_get_a_backward_pass():
    def heads(m, x):
        hidden = m.act(2 * x)
        return m.first(hidden), m.second(hidden)

    models = twins(Habit(heads))
    for model in models:
        for output in model(sample()):
            output.sum().backward()
    assert_alike(*map(gradients, models))


@functools.cache
def projection():
    return torch.randn(WIDTH)


class Cached(nn.Module):
    def forward(self, x):
        return torch.tanh(x * projection())


class Catching(nn.Module):
    def forward(self, x):
        try:
            return torch.tanh(x * torch.linalg.cholesky(-torch.eye(2)).sum())
        except RuntimeError:
            return x


class Flagged(nn.Module):
    def forward(self, x):
        return torch.tanh(x * float(os.environ.get("A_MODELS_SCALE", "1")))


@pytest.mark.parametrize(
    ("kind", "word"), [(Cached, "cache"), (Catching, "errors"), (Flagged, "environment")]
)
def test_code_that_a_graph_would_change_runs_as_written(kind, word, monkeypatch):
    model = kind()
    report = sf.nn.fuse(model)
    model(sample())
    monkeypatch.setenv("A_MODELS_SCALE", "2")
    assert torch.equal(model(sample()), kind()(sample())) and word in report.left[0].note


def test_a_failed_assertion_is_the_models_own():
    def checks(m, x):
        assert x.isfinite().all()
        return gate(m, x)

    with pytest.raises(AssertionError):
        twins(Habit(checks))[0](sample() / 0)


def test_an_error_leaves_the_blocks_that_it_was_raised_in():
    def looks_up(m, x):
        with torch.no_grad():
            scale = m.shift[(100 * x).long()]
        return gate(m, x) * scale

    with pytest.raises(IndexError):
        twins(Habit(looks_up))[0](sample())
    assert torch.is_grad_enabled()


def test_a_checkpoint_that_stops_early_leaves_autocast_no_old_weights():
    def ends_in_float32(m, x):
        hidden = gate(m, x)
        with torch.autocast("cpu", enabled=False):
            return torch.tanh(hidden.float() * m.weight)

    model = twins(Habit(ends_in_float32))[0]
    with torch.autocast("cpu", torch.bfloat16):
        output = checkpoint(model, sample(), use_reentrant=False)
    output.sum().backward()
    for value in (1, 0):
        nn.init.constant_(model.first.weight, value)
        with torch.autocast("cpu", torch.bfloat16):
            assert functional.linear(sample(), model.first.weight).any() == value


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
    class Helped(Habit):
        def helper(self, x):
            return x

    outsider, linear = nn.Tanh(), functional.linear
    models = twins(Helped(lambda m, x: m.last(outsider(m.helper(gate(m, x))))))

    def compare():
        assert_alike(*(both_ways(model, sample()) for model in models))

    for method in (torch.Tensor.sin, torch.Tensor.cos):
        models[0].last = models[1].last = method
        compare()
    with mock.patch.object(Helped, "helper", lambda self, x: 2 * x):
        compare()
    with mock.patch.object(functional, "linear", lambda *args: 2 * linear(*args)):
        compare()
    with outsider.register_forward_hook(lambda _, __, output: 2 * output):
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


def hooked_if_recorded(m, x):
    """Dynamo captures it under `no_grad` alone."""
    y = noisy(m, x)
    y = functional.scaled_dot_product_attention(y[None], y[None], y[None], dropout_p=0.5)[0]
    if y.requires_grad:
        y.retain_grad()
    return y


@pytest.mark.parametrize("trouble", ["no second graph", "counter", "probe"])
def test_a_reentrant_checkpoint_draws_its_masks_again(trouble):
    model = twins(Habit(hooked_if_recorded if trouble == "no second graph" else noisy))[0]
    outputs, x = [], sample().requires_grad_()
    for _ in range(2):
        loss = checkpoint(lambda y: outputs.append(model(y)) or outputs[-1], x, use_reentrant=True).sum()
        if trouble == "probe":
            with model.act.register_forward_hook(lambda *_: None), torch.no_grad():
                model(x)
        with FlopCounterMode(display=False) if trouble == "counter" else torch.enable_grad():
            loss.backward()
        assert_close(*outputs[-2:])


def test_a_checkpoint_is_recomputed_by_its_own_graph_though_a_more_general_one_has_come():
    def gradient(model):
        inputs = [sample(rows).requires_grad_() for rows in (5, 20)]
        sum(checkpoint(model, x, use_reentrant=False).square().sum() for x in inputs).backward()
        return inputs[0].grad

    # Rows of 5 are left to torch, but not rows of any length.
    with mock.patch.object(operators, "_SHORTEST_ROW", WIDTH):
        assert_close(*map(gradient, twins(Habit(lambda m, x: 2 * gate(m, x).mT.contiguous().softmax(-1)))))


def test_a_function_mode_sees_each_call_once():
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            return 2 * result if function is functional.linear else result

    models, x = twins(Habit(gate)), sample()
    with Doubling():
        outputs = [model(x) for model in models]
    assert_close(*outputs)
    with torch.device("cpu"):
        assert regions(models[0](x)) == 1


def test_fusing_goes_on_when_dynamo_is_turned_on_again():
    model = twins(Habit(gate))[0]
    with torch.compiler.set_stance("force_eager"):
        assert regions(model(sample())) == 0
    assert regions(model(sample())) == 1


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
    weight = weakref.ref(model.first.weight)
    del model
    assert weight() is None and str(report) and gc.isenabled()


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
