"""`offload="cpu"`. With CPU parameters the same buckets and copies run."""

import pytest
import torch
from support.optimizers import (
    ADAMW,
    BY_NAME,
    FUSED,
    assert_same,
    each,
    each_storage,
    parameters,
    set_grads,
    snapshot,
    through_a_file,
    train,
    trained,
)

from stepfuse.backends.llvm.driver import CHUNK
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.runtime import double_buffer, offload
from stepfuse.runtime.adapter import CopyStream

SHAPES = [(3,), (301, 7, 70), (0, 2), (), (CHUNK + 5,)]


@pytest.fixture(autouse=True)
def _small_buckets(monkeypatch):
    monkeypatch.setattr(offload, "BUCKET", CHUNK + 100)


@each()
def test_offloading_changes_no_bit(case):
    shapes = SHAPES if case in FUSED else case.shapes
    assert_same(
        *(trained(case.ours, shapes, 5, max_grad_norm=50.0, offload=where) for where in ("cpu", None))
    )


@each_storage
def test_offloading_changes_no_bit_in_any_storage_or_layout(storage):
    results = []
    for where in ("cpu", None):
        params = parameters(SHAPES, torch.bfloat16)
        params[1].data = params[1].data.permute(2, 0, 1)[:, ::2]
        train(optimizer := BY_NAME["LAMB"].ours(params, offload=where, **storage), params, 3)
        results.append(snapshot(optimizer))
    assert_same(*results)


def test_copies_may_finish_as_late_as_their_tickets_allow(monkeypatch):
    """A GPU's copies are asynchronous. This stand-in holds each back until someone waits for it."""
    queue, sizes, copy = [], [], CopyStream.send

    def send(self, pairs):
        queue.append(pairs)
        sizes.append(sum(target.numel() for target, _ in pairs))
        return pairs

    def wait(self, ticket=None):
        while queue and (ticket is None or any(pairs is ticket for pairs in queue)):
            copy(self, queue.pop(0))

    for name, method in (("send", send), ("wait", wait), ("finish", wait)):
        monkeypatch.setattr(CopyStream, name, method)
    assert_same(trained(ADAMW.ours, SHAPES, 3, offload="cpu"), trained(ADAMW.ours, SHAPES, 3))
    assert len(sizes) > 12 and max(sizes) <= 2 * offload.BUCKET


def test_it_stays_an_ordinary_optimizer():
    results = []
    for where in ("cpu", None):
        params = parameters([(9, 4), (5,)], torch.bfloat16)
        optimizer = ADAMW.ours(params, offload=where, master_weights=True, skip_nonfinite=True)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(5):
            set_grads(params, step)
            params[1].grad[0] = torch.inf if step == 2 else 1
            params[0].grad = params[0].grad.relu().to_sparse(1) if step == 3 else params[0].grad
            optimizer.step()
            scheduler.step()
            optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        results.append(snapshot(optimizer))
    assert_same(*results)


def test_each_of_two_devices_is_waited_for(monkeypatch):
    """Every other tensor is said to be on a second device, whose copies finish later than the first one's."""
    params, queues = parameters([(offload.BUCKET // 3 + 5,)] * 9), {}

    def device_of(view):
        storages = [tensor.untyped_storage().data_ptr() for p in params[::2] for tensor in (p, p.grad)]
        return "cuda:1" if view.untyped_storage().data_ptr() in storages else "cuda:0"

    class LateCopies(CopyStream):
        def __init__(self, device):
            super().__init__(TORCH)
            self.device, self.queue = device, queues.setdefault(device, [])

        def send(self, pairs):
            assert all(self.device == "cuda:0" or "cuda:1" in map(device_of, pair) for pair in pairs)
            self.queue.append(pairs)
            return pairs

        def wait(self, ticket=None):
            while self.queue and (ticket is None or any(pairs is ticket for pairs in self.queue)):
                super().send(self.queue.pop(0))

        finish = wait

    twins = train(ADAMW.ours(twins := [p.detach().clone() for p in params]), twins, 2)
    monkeypatch.setattr(double_buffer, "device_of", device_of)
    monkeypatch.setattr(type(TORCH), "copy_stream", lambda self, device: LateCopies(device))
    assert_same(train(ADAMW.ours(params, offload="cpu"), params, 2), twins)
    assert queues == {"cuda:0": [], "cuda:1": []}
