"""Long runs and many optimizers leak nothing."""

import gc
import sys
import weakref

import pytest
import torch

import stepfuse as sf


def live_blocks():
    gc.collect()
    sys._clear_type_cache()  # it holds a varying number of attribute names
    return sys.getallocatedblocks()


@pytest.mark.parametrize("steps", [2000, pytest.param(20_000, marks=pytest.mark.slow)])
def test_memory_stays_flat_under_a_changing_rate_and_new_gradients(steps):
    params = [torch.zeros(size, dtype=torch.bfloat16) for size in (3, 100, 1000)]
    optimizer = sf.optim.AdamW(params, master_weights=True, max_grad_norm=1.0)
    marks = []
    for step in range(steps + 1):
        optimizer.param_groups[0].update(lr=1 / (step + 100), weight_decay=1 / (step + 10))
        for param in params:
            param.grad = torch.randn_like(param)
        optimizer.step()
        if step in (steps // 4, steps):
            marks.append(live_blocks())
    assert marks[1] - marks[0] < 1000  # one object a step would be 1,500


def test_a_thousand_dropped_optimizers_leak_nothing():
    def use_and_drop(count):
        for _ in range(count):
            param = torch.zeros(10)
            param.grad = torch.ones(10)
            optimizer = sf.optim.LAMB([param], max_grad_norm=1.0)
            optimizer.step()
            optimizer.step()
        return weakref.ref(optimizer), weakref.ref(param)

    use_and_drop(20)
    before = live_blocks()
    assert [reference() for reference in use_and_drop(1000)] == [None, None]
    assert live_blocks() - before < 500
