"""What `fuse` keeps of a model, and modules that are not what their names say."""

import copy
import inspect
import pickle
import threading

import pytest
import torch
from support.layers import has_fused_head, is_compiled
from support.models import assert_alike, batch, gradients, outcome, tiny, twins
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import stepfuse as sf


def both_ways(model, x):
    model.zero_grad()
    x = x.clone().requires_grad_()
    y = model(x)
    y.backward(torch.linspace(-1, 2, y.numel()).view(y.shape))
    return {"output": y.detach(), "input": x.grad, **gradients(model)}


class LlamaRMSNorm(nn.Module):
    """It computes whatever it is told to."""

    def __init__(self, formula):
        super().__init__()
        self.weight, self.eps, self.formula = nn.Parameter(torch.randn(8)), 0.3, formula

    def forward(self, x):
        return self.formula(self, x)


def scaled(self, x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)


COMPILED = {
    "rms": lambda m, x: scaled(m, x) * m.weight,
    "one plus weight": lambda m, x: scaled(m, x) * (1 + m.weight),
    "eps outside": lambda m, x: x / (x.square().mean(-1, keepdim=True).sqrt() + m.eps) * m.weight,
    "centred": lambda m, x: (x - x.mean(-1, True)) / (x.var(-1, keepdim=True, correction=0) + m.eps).sqrt(),
    "reflected": lambda m, x: (2 - x) * (3 / (1 + x * x)) - m.weight,
    "weight first": lambda m, x: (m.weight - x) * (m.weight / (2 + x.tanh())),
}
LEFT = {
    "other axis": lambda m, x: x * x.pow(2).mean(-2, keepdim=True).rsqrt(),
    "unbiased": lambda m, x: x / x.var(-1, keepdim=True).sqrt(),
    "detached": lambda m, x: x * x.pow(2).mean(-1, keepdim=True).detach().rsqrt(),
    "clamped": lambda m, x: scaled(m, x).clamp(max=100.0),
    "by value": lambda m, x: x * 2 + 1 if x.abs().max() > 50 else scaled(m, x),
    "rounded": lambda m, x: scaled(m, x).bfloat16().float() * m.weight,
    "contiguous": lambda m, x: scaled(m, x).contiguous(),
    "in place": lambda m, x: scaled(m, x).mul_(2),
}


@pytest.mark.parametrize("name", [*COMPILED, *LEFT])
def test_a_module_is_compiled_from_what_it_does_or_left_alone(name):
    plain = LlamaRMSNorm({**COMPILED, **LEFT}[name])
    fused = copy.deepcopy(plain)
    report, x = sf.nn.fuse(fused), torch.randn(3, 5, 8)
    assert len(report.fused) == is_compiled(fused(x.clone().requires_grad_())) == (name in COMPILED)
    assert_alike(both_ways(fused, x), both_ways(plain, x))
    fused.eps = plain.eps = 2.0
    assert_alike(both_ways(fused, 100 * x), both_ways(plain, 100 * x))


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * x.sigmoid() * self.calls


def test_a_module_with_state_runs_once_a_call_and_fusing_draws_no_numbers():
    model, before = Counting(), torch.get_rng_state()
    assert "its own state" in str(sf.nn.fuse(model))
    sf.nn.fuse(nn.Dropout())
    assert torch.equal(torch.get_rng_state(), before)
    model(torch.ones(4))
    assert model.calls == 1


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
    assert not is_compiled(model(**batch()).loss)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_fused_and_independent(clone):
    fused, plain = twins(tiny("llama"))
    twin = clone(fused)
    with torch.no_grad():
        for param in fused.parameters():
            param.zero_()
    assert has_fused_head(twin(**batch()).loss)
    assert_alike(outcome(twin), outcome(plain))


@pytest.mark.parametrize("name", ["", "lm_head", "model.norm", "model.layers.0.mlp.act_fn"])
def test_hooks_see_and_change_what_they_did(name):
    found = []
    for model in twins(tiny("llama")):
        module, seen = model.get_submodule(name), {}

        def hook(module, args, output, seen=seen):
            seen["output"] = (output if name else output.logits).detach()
            return 2 * output if name else None

        module.register_forward_hook(hook)
        if name:
            module.register_full_backward_hook(lambda _, __, grads, seen=seen: seen.update(grad=grads[0]))
        model.lm_head.weight.register_hook(lambda grad: 3 * grad)
        found.append({**outcome(model), **seen})
    assert_alike(*found)


def test_a_replaced_forward_and_a_replaced_head_are_respected():
    models = twins(tiny("llama"))
    for model in models:
        model.model.norm.forward = torch.sin
        torch.manual_seed(1)
        model.resize_token_embeddings(140, mean_resizing=False)
    assert has_fused_head(models[0](**batch()).loss)
    assert_alike(*map(outcome, models))


def test_torchs_own_modules():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, activation="gelu", batch_first=True)
    layers = nn.Linear(8, 8), nn.ReLU(inplace=True), nn.RMSNorm(8), nn.Softmax(-1), nn.BatchNorm1d(5)
    models, x = twins(nn.Sequential(layer, *layers)), torch.randn(3, 5, 8)
    assert_alike(*(both_ways(model, x) for model in models), 1e-4)


def test_a_lazy_module():
    model = nn.LazyLinear(3)
    sf.nn.fuse(model)
    assert_close(model(torch.eye(4)), model.weight.T + model.bias)


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.inner = function, nn.Dropout(0.5)

    def forward(self, x):
        return self.function(self, x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_function_draws_the_same_masks_again(reentrant):
    def noisy(self, x):
        return checkpoint(lambda y: self.inner(functional.dropout(y, 0.5)), x, use_reentrant=reentrant)

    model, x = twins(Calls(noisy))[0], torch.ones(999, requires_grad=True)
    y = model(x)
    y.sum().backward()
    assert torch.equal(x.grad, y) and set(y.tolist()) == {0.0, 4.0}


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: functional.linear(x, x, out=torch.empty(4, 4)),
        lambda _, x: functional.linear(input=x, weight=x[0]),
        lambda _, x: torch.addmm(x, x, x, beta=0.5),
        lambda _, x: functional.gelu(x, out=torch.empty(4, 4)),
        lambda _, x: functional.softmax(x, 0),
        lambda _, x: functional.linear(x.to_sparse(), x),
        lambda _, x: torch.vmap(lambda row: functional.layer_norm(row, [4]))(x),
    ],
)
def test_unusual_calls_are_torchs(function):
    x = torch.randn(4, 4)
    assert_close(*(model(x) for model in twins(Calls(function))))


def test_an_exception_and_other_threads_are_left_outside():
    def other_thread(self, x):
        found = []
        thread = threading.Thread(target=lambda: found.append(functional.rms_norm(x, [4])))
        thread.start()
        thread.join()
        raise KeyError(is_compiled(found[0]))

    x = torch.ones(4, requires_grad=True)
    with pytest.raises(KeyError, match="False"):
        twins(Calls(other_thread))[0](x)
    assert not is_compiled(functional.rms_norm(x, [4]))


@pytest.mark.parametrize("how", ["compile", "broken graph", "export", "fx", "trace", "func"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tracers_see_the_model(how):
    middle = Calls(lambda _, x: (torch._dynamo.graph_break(), functional.layer_norm(x, [8]))[1])
    inner = middle if how == "broken graph" else nn.LayerNorm(8)
    fused, plain = twins(nn.Sequential(nn.Linear(8, 8), inner, nn.GELU("tanh"), nn.RMSNorm(8)))
    x = torch.randn(3, 8)
    traced = {
        "compile": lambda: torch.compile(fused, backend="aot_eager", fullgraph=True),
        "broken graph": lambda: torch.compile(fused, backend="aot_eager"),
        "export": lambda: torch.export.export(fused, (x,)).module(),
        "fx": lambda: torch.fx.symbolic_trace(fused),
        "trace": lambda: torch.jit.trace(fused, x),
        "func": lambda: lambda y: torch.func.vjp(fused, y)[0],
    }[how]()
    assert_close(traced(2 * x), plain(2 * x))


@pytest.mark.parametrize("part", ["model.layers.0.mlp", pytest.param("", marks=pytest.mark.slow)])
def test_a_language_model_trains_when_it_or_a_part_is_compiled(part):
    fused, plain = twins(tiny("llama", num_hidden_layers=1))
    fused.get_submodule(part).compile(backend="eager")
    assert has_fused_head(fused(**batch()).loss) == bool(part)
    assert_alike(outcome(fused), outcome(plain))


def test_only_a_module_can_be_fused():
    with pytest.raises(TypeError, match="model is a function"):
        sf.nn.fuse(both_ways)
