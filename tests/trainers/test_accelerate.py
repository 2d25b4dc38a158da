"""Accelerate's wrapper, its clipping, accumulation and checkpoints."""

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState

import stepfuse as sf


@pytest.fixture(autouse=True)
def _forget_accelerators():
    """Accelerate keeps its settings in a process-wide singleton."""
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def network(dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(6, 20), torch.nn.Tanh(), torch.nn.Linear(20, 3)).to(dtype)


def loss_at(model, index):
    inputs = torch.randn(4, 6, generator=torch.Generator().manual_seed(index))
    return (model(inputs.to(model[0].weight.dtype)).float() - inputs[:, :3]).square().sum()


def train(accelerator, model, optimizer, indices):
    for index in indices:
        accelerator.backward(loss_at(model, index))
        optimizer.step()
        optimizer.zero_grad()


def accumulate(kind, keywords, clip):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = network()
    optimizer = kind(model.parameters(), lr=0.1, momentum=0.9, **keywords)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)
    for index in range(8):
        with accelerator.accumulate(model):
            accelerator.backward(loss_at(model, index))
            if clip and accelerator.sync_gradients:
                assert accelerator.clip_grad_norm_(model.parameters(), clip) > clip
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize(("keywords", "clip"), [({}, 0.5), ({"max_grad_norm": 0.5}, None)])
def test_accumulation_and_clipping_match_torch(keywords, clip):
    expected = accumulate(torch.optim.SGD, {"foreach": False}, 0.5)
    torch.testing.assert_close(accumulate(sf.optim.SGD, keywords, clip), expected, rtol=1e-5, atol=1e-6)


STORAGE = [{"master_weights": True}, {"master_weights": True, "state_dtype": torch.int8}]


@pytest.mark.parametrize("keywords", STORAGE, ids=["masters", "int8"])
def test_prepare_leaves_existing_state_as_it_is(keywords):
    accelerator = Accelerator(cpu=True)
    results = []
    for prepares in (False, True):
        model = network(torch.bfloat16)
        optimizer = sf.optim.AdamW(model.parameters(), **keywords)
        train(accelerator, model, optimizer, range(3))
        if prepares:
            model, optimizer = accelerator.prepare(model, optimizer)
        train(accelerator, model, optimizer, range(3, 6))
        results.append((model.state_dict(), optimizer.state_dict()["state"]))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("keywords", STORAGE, ids=["masters", "int8"])
def test_save_state_and_load_state_are_bit_identical(tmp_path, keywords):
    results = []
    for resumes in (False, True):
        accelerator = Accelerator(cpu=True)
        model = network(torch.bfloat16, seed=int(resumes))
        model, optimizer = accelerator.prepare(model, sf.optim.AdamW(model.parameters(), **keywords))
        if resumes:
            accelerator.load_state(str(tmp_path))
        else:
            train(accelerator, model, optimizer, range(3))
            accelerator.save_state(str(tmp_path))
        train(accelerator, model, optimizer, range(3, 6))
        results.append((model.state_dict(), optimizer.state_dict()["state"]))
    torch.testing.assert_close(*results, rtol=0, atol=0)
