"""Formulas on one tensor, as Triton's direct kernels: their results, and how often they launch and upload."""

import collections

import pytest
import torch
from support.gpu import assert_identical, assert_same_as_llvm, give_gradients, randn, snapshot, tensors
from support.random_formulas import compiled, random_results
from support.rows import CASES, inputs_for, results
from support.sampling import every
from torch.testing import assert_close

import stepfuse as sf
from stepfuse import backends
from stepfuse.bridge.tensors import queues
from stepfuse.lang.derivatives import derivative
from stepfuse.lang.formula import Formula
from stepfuse.nn import fused
from stepfuse.nn.function import fill
from stepfuse.nn.layers import gates, norms
from stepfuse.runtime import formulas
from stepfuse.runtime.cache import Cache


@pytest.fixture
def direct(device, monkeypatch):
    """The module, with tiles so small that tiny tensors have several in each direction."""
    from stepfuse.backends.triton import direct

    monkeypatch.setattr(fused, "calls", Cache(100))
    monkeypatch.setattr(direct, "TILE", 128)
    monkeypatch.setattr(direct, "LONGEST_TILE", 1024)
    return direct


@pytest.fixture
def counts(direct, monkeypatch):
    """Counts launches, uploads and jobs. Under each kernel's text, it counts how often that was asked for."""
    found = collections.Counter()

    def counted(name, function):
        return lambda *args: found.update([name]) or function(*args)

    def load(source, device, load=direct.launcher):
        found.update([source.text])
        return counted("launches", load(source, device))

    monkeypatch.setattr(direct, "launcher", load)
    monkeypatch.setattr(backends, "build", counted("jobs", backends.build))
    monkeypatch.setattr(queues.TorchQueue, "upload", counted("uploads", queues.TorchQueue.upload))
    for route in (norms._RMS_NORM, gates._GATED):
        monkeypatch.setattr(route, "forced", True)
    return found


@pytest.mark.parametrize(("width", "quick"), [(6, False), (64, True)])
@pytest.mark.parametrize("name", CASES)
def test_formulas_follow_torch(device, counts, name, width, quick):
    ours, theirs, shapes = CASES[name]
    inputs = inputs_for(shapes, width, device)
    found = results(compiled(ours, quick), inputs)
    assert_close(found, results(theirs, inputs, torch.float64), rtol=2e-5, atol=2e-5, check_dtype=False)
    assert bool(counts["launches"]) == (name != "columns")  # its elements wait for a sum across rows


@pytest.mark.parametrize("name", ["labels", "mean loss", "normed rotary"])
def test_a_long_row_is_walked(device, direct, monkeypatch, name):
    monkeypatch.setattr(direct, "LONGEST_TILE", 16)
    ours, theirs, shapes = CASES[name]
    inputs = [x[:1, :1] if x.ndim == 4 else x for x in inputs_for(shapes, 38, device)]
    found = results(compiled(ours, True), inputs)
    assert_close(found, results(theirs, inputs, torch.float64), rtol=2e-5, atol=2e-5, check_dtype=False)


@pytest.mark.parametrize("longest", [16, 64], ids=["walked", "held"])
def test_a_loss_and_its_gradient_in_place_are_one_launch(device, direct, counts, monkeypatch, longest):
    monkeypatch.setattr(direct, "LONGEST_TILE", longest)
    ours, theirs, shapes = CASES["labels"]
    x, label = inputs_for(shapes, 40, device)
    x = x.bfloat16()
    expected = (
        results(lambda x: theirs(x, label), [x])[0],
        torch.func.grad(lambda x: theirs(x, label).sum())(x.float()),
    )
    formula = Formula(lambda x, label: (ours(x, label), derivative(ours(x, label), x, 1.0)), quick=True)
    losses = torch.empty(4, 1, device=device)
    fill(formula, {"x": x, "label": label}, [losses, x])
    assert_close((losses, x), (expected[0], expected[1].bfloat16()))
    assert counts["launches"] == 1


@pytest.mark.parametrize(
    ("layer", "shape", "launches"),
    [
        (lambda x, w: sf.nn.functional.rms_norm(x, [48], w), lambda tokens: (48,), 3),
        (sf.nn.functional.swiglu, lambda tokens: (2, tokens, 48), 2),
    ],
    ids=["rms_norm", "swiglu"],
)
def test_a_layer_uploads_nothing_and_builds_nothing_at_a_new_length(device, counts, layer, shape, launches):
    for tokens in (4, 7, 2):
        counts["launches"] = 0
        results(
            layer,
            [randn((2, tokens, 48), 0, device=device), randn(shape(tokens), 1, device=device)],
            torch.bfloat16,
        )
        assert counts["launches"] == launches
    assert len(counts) == 1 + launches  # the same kernels each time, and no job or upload


def test_instances_share_out_the_rows_of_a_sum(device, direct, monkeypatch):
    monkeypatch.setattr(direct, "_SUMMING_THREADS", 3 * 128)
    ours, theirs, shapes = CASES["modulation"]
    inputs = inputs_for([(1, 23, "w"), *shapes[1:2], (1, 1, "w"), ()], 40, device)
    found = results(compiled(ours, True), inputs)
    assert_close(found, results(theirs, inputs, torch.float64), rtol=2e-5, atol=2e-5, check_dtype=False)


def test_strict_formulas_have_the_cpus_bits_on_any_strides(device, direct):
    @sf.nn.pointwise
    def mixed(x, y, mask, count, seed):
        noise = sf.rand(seed)
        return sf.where(mask & (count != 2**24 + 1), sf.rounded(x * y, "bfloat16"), sf.flip(noise)), sf.max(x)

    def scenario(device):
        x = randn((5, 3, 30), 0, device=device)[:, :, 1::3].permute(1, 2, 0)
        mask = randn((10, 1), 2, device=device) > 0
        count = 2**24 + torch.arange(5, device=device)
        return mixed(
            x, randn((3, 1, 5), 1, torch.half, device), mask, count, torch.tensor(2**40 + 3, device=device)
        )

    assert_same_as_llvm(scenario, device)


def test_a_kernel_is_prepared_once_for_each_layout_and_alignment(device, counts):
    double, x = sf.kernel(lambda x: 2 * x), randn(65, 0, device=device)
    formulas._prepared.cache_clear()
    for view in (x[:64], x[1:], x[:64].clone(), x.clone()[1:]):
        assert_identical(double(view), 2 * view)
    assert sorted(counts.values()) == [1, 1, 4]  # two kernels, each asked for once, and the launches


def test_the_same_numbers_give_the_same_bits(device, direct):
    ours, _, shapes = CASES["normed rotary"]
    function, inputs = compiled(ours, True), inputs_for(shapes, 8, device)
    assert_identical(results(function, inputs), results(function, inputs))


def test_a_job_gives_the_same_bits_in_one_launch_or_two_and_uploads_no_rate(device, counts, monkeypatch):
    from stepfuse.backends.triton import job

    load, launches = job.launcher, []
    monkeypatch.setattr(job, "launcher", lambda *args: lambda *given: launches.append(load(*args)(*given)))

    def scenario(device):
        params = tensors([(8200,), (3,), (2, 2), (5,), (1,), (4,)], 0, device=device)
        optimizer = sf.optim.AdamW(
            [{"params": [param], "lr": 0.1 * k + 0.1} for k, param in enumerate(params)]
        )
        give_gradients(params, 0)
        for _ in range(2):
            optimizer.step()
        for group in (0, 5):  # only the first groups' numbers go with the launch
            launches.clear()
            counts.clear()
            optimizer.param_groups[group]["lr"] = 0.05
            optimizer.step()
            seen.append((len(launches), counts["uploads"]))
        return snapshot(optimizer)

    seen = []
    assert_same_as_llvm(scenario, device)
    assert seen[:2] == [(1, 0), (1, 1)]
    monkeypatch.setattr(job, "MOST_CHUNKS_IN_ONE", 3)
    assert_same_as_llvm(scenario, device)
    assert seen[4:6] == [(2, 0), (2, 1)]


@pytest.mark.parametrize("seed", every(14, range(40)))
def test_random_formulas_on_random_layouts(device, direct, seed):
    assert_same_as_llvm(lambda device: random_results(seed, device), device, 1e-3)
