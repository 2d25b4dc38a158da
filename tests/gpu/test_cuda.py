"""What only a real GPU can show: waits, streams, tensor rates in graphs, offloading and 64-bit sizes."""

import contextlib

import pytest
import torch
from support.gpu import assert_identical, assert_same_as_llvm, give_gradients, snapshot, tensors, train

import stepfuse as sf
from stepfuse.bridge.tensors import products

pytestmark = pytest.mark.gpu

SHAPES = [(300_001,), (129, 1030), (7,)]
MIXED = {"master_weights": True, "max_grad_norm": 1.0, "skip_nonfinite": True}


@contextlib.contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def keep_busy():
    """Queues enough work that the host runs well ahead of the device."""
    torch.cuda._sleep(500_000_000)


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("AdamW", torch.float32, {}),
        ("AdamW", torch.bfloat16, MIXED),
        ("AdamW", torch.float32, {"state_dtype": torch.int8}),
        ("LAMB", torch.float32, {}),
    ],
    ids=str,
)
def test_many_chunks_give_the_same_bits_on_every_run(name, dtype, options):
    def scenario(device):
        return train(name, device, dtype, [(3_000_017,), *SHAPES], lr=0.1, **options)

    assert_same_as_llvm(scenario, "cuda", low_bit="state_dtype" in options)
    assert_identical(scenario("cuda"), scenario("cuda"))


@pytest.mark.parametrize("name", ["AdamW", "LAMB"])
def test_a_warm_step_never_waits(name):
    def scenario(device):
        params = tensors(SHAPES, 0, torch.bfloat16, device)
        rate, scale = torch.tensor(0.125, device=device), torch.tensor(4.0, device=device)
        groups = [{"params": params[:1], "lr": rate}, {"params": params[1:], "ema_decay": 0.9}]
        optimizer = getattr(sf.optim, name)(groups, loss_scale=scale, **MIXED)
        grads = [tensors(SHAPES, step + 1, torch.bfloat16, device) for step in range(8)]
        grads[5][1][3, 3] = torch.nan
        for step in range(8):
            if step == 2 and device == "cuda":
                keep_busy()  # so each upload's staging memory must outlast the later steps
            with no_waiting() if step else contextlib.nullcontext():
                for param, grad in zip(params, grads[step]):
                    param.grad = grad
                rate.mul_(0.5)
                optimizer.param_groups[1]["lr"] = 0.1 / (step + 1)
                optimizer.step()
        return snapshot(optimizer)

    assert_same_as_llvm(scenario, "cuda")


def test_grad_scaler_skips_on_the_device():
    results = []
    for module, options in ((sf.optim, {"fused": True}), (torch.optim, {"foreach": False})):
        param = tensors([(1100,)], 0, device="cuda")[0].requires_grad_()
        optimizer, scaler = module.AdamW([param], lr=0.1, **options), torch.amp.GradScaler("cuda")
        for factor in (1.0, 2.0, torch.inf, 3.0):
            optimizer.zero_grad()
            scaler.scale((param * param).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        results.append((param.detach(), float(optimizer.state[param]["step"])))
    torch.testing.assert_close(*results)


def test_steps_run_on_the_current_stream():
    expected = train("AdamW", "cuda", shapes=SHAPES, steps=4, max_grad_norm=1.0)
    params = tensors(SHAPES, 0, device="cuda")
    optimizer = sf.optim.AdamW(params, max_grad_norm=1.0)
    for step in range(4):
        give_gradients(params, step)
        ready = [param.grad.clone() for param in params]
        optimizer.zero_grad(set_to_none=False)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            keep_busy()  # on any other stream, the step would see zeros
            for param, grad in zip(params, ready):
                param.grad.copy_(grad)
            optimizer.step()
        torch.cuda.synchronize()
    assert_identical(snapshot(optimizer), expected)


def test_a_whole_training_step_replays_with_a_tensor_rate_and_skipping():
    def run(graphed):
        weight = tensors([(1100,)], 0, device="cuda")[0].requires_grad_()
        data, rate = torch.ones_like(weight), torch.tensor(0.1, device="cuda")
        optimizer = sf.optim.AdamW([weight], lr=rate, capturable=True, max_grad_norm=1.0, skip_nonfinite=True)

        def iteration():
            optimizer.zero_grad()
            (weight * weight * data).sum().backward()
            optimizer.step()

        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            iteration()
        torch.cuda.current_stream().wait_stream(side)
        graph, skipped = torch.cuda.CUDAGraph(), []
        if graphed:
            with torch.cuda.graph(graph):
                iteration()
        for value in (2.0, torch.inf, -1.0):
            data.fill_(value)
            rate.mul_(0.5)
            (graph.replay if graphed else iteration)()
            skipped.append(optimizer.skipped)
        assert skipped == [False, True, False]
        return snapshot(optimizer), optimizer.grad_norm

    assert_identical(run(graphed=True), run(graphed=False))


@pytest.mark.parametrize(
    ("name", "dtype", "options"), [("AdamW", torch.bfloat16, MIXED), ("LAMB", torch.float32, {})]
)
def test_offloading_keeps_state_on_the_host(name, dtype, options):
    shapes = [(5_000_003,), *SHAPES]  # three buckets
    params = tensors(shapes, 0, dtype, "cuda")
    optimizer = getattr(sf.optim, name)(params, offload="cpu", **options)
    for step in range(3):
        give_gradients(params, step)
        optimizer.step()
    assert all(value.is_cpu for state in optimizer.state.values() for value in state.values())
    assert_identical(snapshot(optimizer), train(name, "cpu", dtype, shapes, **options))


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_one_norm_spans_devices(other):
    if other != "cpu" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")

    def scenario(device):
        params = tensors(SHAPES, 0, device=device)
        params[1] = params[1].to("cpu" if device == "cpu" else other)
        optimizer = sf.optim.AdamW(params, max_grad_norm=1.0)
        for step in range(3):
            give_gradients(params, step)
            optimizer.step()
        return snapshot(optimizer)

    assert_same_as_llvm(scenario, "cuda")


@pytest.mark.parametrize("accumulates", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_products_add_up_in_float32_under_any_of_torchs_settings(dtype, accumulates, request):
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False))
    torch.backends.cuda.matmul.allow_fp16_accumulation = accumulates
    total, ones = torch.full((8, 8), torch.nan, device="cuda"), torch.ones(8, 8, dtype=dtype, device="cuda")
    products.add_product(total, 4096 * ones, ones, first=True)
    products.add_product(total, ones, ones, first=False)
    assert total.unique().tolist() == [8 * 4097]


def test_sizes_are_64_bit():
    size = 2**31 + 17
    if torch.cuda.mem_get_info()[0] < 5 * size:
        pytest.skip("needs 10 GiB of free GPU memory")
    param = torch.ones(size, dtype=torch.bfloat16, device="cuda")
    stepper = sf.Stepper(sf.rules.sgd, [param], lr=0.5, skip_nonfinite=True)
    stepper.step([torch.ones_like(param)])
    assert stepper.grad_norm == pytest.approx(size**0.5, rel=1e-12)
    assert all(bool((part == 0.5).all()) for part in param.split(2**28))
