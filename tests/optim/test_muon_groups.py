"""Which parameters `muon_groups` gives to Muon, and how filters are updated."""

import pytest
import torch
from support.layers import PROCESSORS
from support.optimizers import parameters, set_grads, trained
from torch import nn

import stepfuse as sf
from stepfuse.bridge.tensors import products
from stepfuse.optim.linalg import newton_schulz
from stepfuse.runtime import calls


def for_muon(model, **options):
    muon, adamw = sf.optim.muon_groups(model, **options)
    names = {param: name for name, param in model.named_parameters() if param.requires_grad}
    assert sorted(names[param] for param in muon["params"] + adamw["params"]) == sorted(names.values())
    return [names[param].removesuffix(".weight") for param in muon["params"]]


def holding(**members):
    module = nn.Module()
    for name, member in members.items():
        setattr(module, name, member)
    return module


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.Linear(4, 4)


def linear():
    return nn.Linear(4, 4)


def test_a_resnet_with_and_without_its_classifier():
    model = holding(stem=nn.Conv2d(3, 4, 7), layer=nn.Sequential(Block(), Block()), fc=linear())
    hidden = ["stem", "layer.0.conv", "layer.0.head", "layer.1.conv", "layer.1.head"]
    assert for_muon(model) == hidden
    model.fc = nn.Identity()
    assert for_muon(model) == hidden


def test_plain_models():
    assert for_muon(nn.Sequential(linear(), nn.ReLU(), linear(), nn.Softmax(1))) == ["0"]
    assert for_muon(holding(layers=nn.ModuleList([linear(), linear()]))) == ["layers.0"]
    assert for_muon(holding(head=nn.Sequential(linear(), linear()), body=linear())) == ["head.0", "body"]
    assert for_muon(holding(heads=nn.ModuleDict({"a": linear(), "b": linear()}), body=linear())) == ["body"]
    assert for_muon(nn.Sequential(nn.Conv1d(2, 4, 3), nn.Conv1d(4, 2, 1))) == ["0"]
    assert for_muon(linear()) == []


def test_tables_tied_weights_and_frozen_layers():
    model = holding(
        pos_embed=nn.Parameter(torch.ones(9, 4)),
        experts=nn.Parameter(torch.ones(2, 4, 4)),
        words=nn.Embedding(4, 4),
        users=sf.nn.HashEmbedding(4),
        norm=nn.LayerNorm((4, 4)),
        tied=linear(),
        frozen=linear().requires_grad_(False),
        attention=nn.MultiheadAttention(4, 1),
        extra=linear(),
        out=linear(),
    )
    model.tied.weight = model.words.weight
    assert for_muon(model, adamw=[model.extra]) == ["attention.in_proj_weight", "attention.out_proj"]


def test_bad_arguments():
    with pytest.raises(TypeError, match="module itself"):
        sf.optim.muon_groups(linear().parameters())
    with pytest.raises(TypeError, match="adamw holds 'head'"):
        sf.optim.muon_groups(linear(), adamw="head")
    with pytest.raises(ValueError, match="not the model's"):
        sf.optim.muon_groups(linear(), adamw=[linear()])
    with pytest.raises(ValueError, match="no shape yet"):
        sf.optim.muon_groups(nn.Sequential(nn.LazyLinear(3)))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_filter_is_updated_as_torch_updates_its_flattened_matrix(layout):
    shapes = [(6, 3, 2, 2), (9, 2, 1, 2)]
    ours = [nn.Parameter(param.detach().contiguous(memory_format=layout)) for param in parameters(shapes)]
    theirs = [nn.Parameter(param.detach().flatten(1)) for param in parameters(shapes)]
    options = {"lr": 0.05, "adjust_lr_fn": "original"}
    optimizers = (
        sf.optim.MuonAdamW([{"params": ours, "flatten_filters": True}], **options),
        torch.optim.Muon(theirs, **options),
    )
    for step in range(3):
        set_grads(ours, step)
        for param, other in zip(ours, theirs):
            other.grad = param.grad.flatten(1)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close([param.flatten(1) for param in ours], theirs)


def test_a_cycling_scheduler_moves_adamws_momentum_and_not_muons():
    optimizer = sf.optim.MuonAdamW(parameters([(3, 3)]), momentum=0.5)
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9, max_momentum=0.97)
    assert (optimizer.param_groups[0]["betas"][0], optimizer.param_groups[0]["momentum"]) == (0.97, 0.5)


def test_rounded_float32_products_stand_in_for_bfloat16_ones(monkeypatch):
    monkeypatch.setattr(products, "processor", lambda: PROCESSORS["avx2"])
    monkeypatch.setattr(newton_schulz, "_FEWEST_TO_WIDEN", 0)
    monkeypatch.setattr(calls, "_CACHED_STACK", 70)
    # Sums of so few terms hardly depend on their order. An unrounded product would show.
    shapes = [(5, 7), (5, 7), (5, 7), (8, 3)]
    torch.testing.assert_close(
        *(trained(kind, shapes, 3, lr=0.1) for kind in (sf.optim.Muon, torch.optim.Muon))
    )
