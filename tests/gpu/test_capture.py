"""Steps in CUDA graphs. In the interpreter, a recorder stands in for the graph."""

import contextlib
import gc

import pytest
import torch
from support.gpu import assert_identical, give_gradients, snapshot, tensors
from torch.utils._python_dispatch import TorchDispatchMode

import stepfuse as sf
from stepfuse.bridge.tensors import queues
from stepfuse.bridge.tensors.adapter import TorchAdapter
from stepfuse.runtime import batches

SHAPES = [(1100,), (3, 5), (7,)]


class Recorder(TorchDispatchMode):
    """Like a CUDA graph: launches wait for a replay, and torch's operators repeat on the same memory."""

    recording = None

    def __init__(self):
        super().__init__()
        self.work = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "a capture cannot read the device"
        result = operator(*args, **(kwargs or {}))
        if operator is torch.ops.aten.empty.memory_format:
            self.work.append(lambda: result.fill_(0))  # a graph's pool keeps nothing between replays
        elif isinstance(result, torch.Tensor) and not operator.is_view:
            self.work.append(lambda: result.copy_(operator(*args, **(kwargs or {}))))
        return result

    def replay(self):
        for work in self.work:
            work()


@pytest.fixture
def capture(device, monkeypatch):
    """A context manager that yields something with `replay()`."""

    @contextlib.contextmanager
    def on_cuda():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            yield graph

    if device == "cuda":
        yield on_cuda
        return
    from stepfuse.backends.triton import job, launch

    load, upload, begin = launch.launcher, queues.TorchQueue.upload, queues.TorchQueue.__init__

    def deferring(source, device):
        def run(*args):
            if Recorder.recording is None:
                load(source, device)(*args)
            else:
                Recorder.recording.work.append(lambda: load(source, device)(*args))

        return run

    def begin_queue(queue, *args):
        begin(queue, *args)
        queue.capturing = Recorder.recording is not None

    def plain_upload(queue, *args):
        assert not queue.capturing, "a replay would read staging memory that is long gone"
        upload(queue, *args)

    batches.shared_jobs.cache_clear()
    monkeypatch.setattr(job, "launcher", deferring)
    monkeypatch.setattr(launch, "launcher", deferring)
    monkeypatch.setattr(queues.TorchQueue, "__init__", begin_queue)
    monkeypatch.setattr(queues.TorchQueue, "upload", plain_upload)
    monkeypatch.setattr(TorchAdapter, "capturing", lambda self: Recorder.recording is not None)

    @contextlib.contextmanager
    def on_cpu():
        with monkeypatch.context() as patch, Recorder() as recorder:
            patch.setattr(Recorder, "recording", recorder)
            yield recorder

    yield on_cpu
    batches.shared_jobs.cache_clear()


def started(device, warm_steps, name="LAMB"):
    params = tensors(SHAPES, 0, device=device)
    optimizer = getattr(sf.optim, name)(params, lr=0.1, max_grad_norm=1.0, capturable=True)
    for step in range(warm_steps):
        give_gradients(params, step)
        optimizer.step()
    return params, optimizer


@pytest.mark.parametrize(("name", "warm_steps"), [("LAMB", 1), ("AdamW", 2)])
def test_replays_and_plain_steps_take_turns(device, capture, name, warm_steps):
    params, optimizer = started(device, warm_steps, name)
    twins, plain = started(device, warm_steps, name)
    give_gradients(params, 50)
    static = [param.grad for param in params]
    with capture() as graph:
        optimizer.step()
    assert_identical(snapshot(optimizer), snapshot(plain))
    for step, replay in enumerate([False, True, True, False, True], 10):
        give_gradients(twins, step)
        give_gradients(params, step)
        if replay:
            for target, twin in zip(static, twins):
                target.copy_(twin.grad)
            give_gradients(params, 99)  # which the graph must not read
            graph.replay()
        else:
            params[1].grad = twins[1].grad = None
            optimizer.param_groups[0]["lr"] = 0.3
            optimizer.step()
        plain.param_groups[0]["lr"] = 0.1 if replay else 0.3
        plain.step()
        assert_identical(snapshot(optimizer), snapshot(plain))


def test_a_graph_shares_no_table_with_later_steps(device, capture):
    params, optimizer = started(device, 2)
    twins, plain = started(device, 2)
    with capture() as graph:
        optimizer.step()
    started(device, 3)  # another optimizer with the same layouts, and so the same jobs
    batches.shared_jobs.cache_clear()
    gc.collect()
    graph.replay()
    plain.step()
    assert_identical(params, twins)


def test_statistics_follow_replays_and_plain_steps(device, capture):
    param = torch.ones(4, device=device)
    optimizer = sf.optim.SGD([param], max_grad_norm=1.0, skip_nonfinite=True)
    param.grad = static = torch.ones_like(param)
    optimizer.step()
    with capture() as graph:
        optimizer.step()
    for replay, value in [(True, 2.0), (False, 3.0), (True, torch.inf), (False, 4.0), (True, 5.0)]:
        param.grad = static.fill_(value)
        (graph.replay if replay else optimizer.step)()
        assert (optimizer.grad_norm.item(), optimizer.skipped) == (2 * value, value == torch.inf)


def test_an_operator_can_be_captured(device, capture):
    scale = sf.kernel(inplace=((0, 0),))(lambda x: 2 * x + sf.max(x))
    x = torch.ones(1100, device=device)
    with capture() as graph:
        scale(x)
    for _ in range(2):
        graph.replay()
    assert x.unique().tolist() == [9.0]


def test_more_words_than_one_launch_carries(device, capture):
    params = tensors([(2,)] * 20, 0, device=device)
    expected = [param - 1 for param in params]
    stepper, grads = sf.Stepper(sf.rules.sgd, params, lr=0.5), [torch.full_like(p, 2) for p in params]
    with capture() as graph:
        stepper.step(grads)
    graph.replay()
    assert_identical(params, expected)


def test_a_step_that_creates_state_is_refused(device, capture):
    params, optimizer = started(device, 0)
    give_gradients(params, 0)
    with pytest.raises(RuntimeError, match="Take one ordinary step first"), capture():
        optimizer.step()
    assert not optimizer.state
    optimizer.step()
    assert_identical(snapshot(optimizer), snapshot(started(device, 1)[1]))


def test_the_first_step_that_takes_a_norm_is_refused(device, capture):
    param = torch.ones(4, device=device)
    optimizer, param.grad = sf.optim.SGD([param], max_grad_norm=1.0), torch.ones_like(param)
    with pytest.raises(RuntimeError, match="Take one ordinary step first"), capture():
        optimizer.step()


@pytest.mark.parametrize("reason", ["sparse", "offload"])
def test_steps_that_need_the_host_are_refused(device, capture, reason):
    param = torch.ones(4, 3, device=device)
    optimizer = sf.optim.Adam([param], offload="cpu" if reason == "offload" else None)
    param.grad = torch.ones_like(param).to_sparse(1) if reason == "sparse" else torch.ones_like(param)
    optimizer.step()
    with pytest.raises(RuntimeError, match=f"{reason}.*cannot be captured"), capture():
        optimizer.step()
