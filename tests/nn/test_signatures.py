"""Layers and losses take MindSpore's and Paddle's positional forms, as well as torch's."""

import pytest
import torch
from torch.nn import functional

import stepfuse as sf

pytestmark = pytest.mark.filterwarnings("ignore:size_average and reduce")
INPUT, TARGET = torch.tensor([[1.5, -2.0], [0.5, 3.0]]), torch.tensor([[1.0, 0.0], [1.0, 0.25]])
WEIGHT, POSITIVE = torch.tensor([0.5, 3.0]), torch.tensor([4.0, 2.0])
each_reduction = pytest.mark.parametrize("reduction", ["sum", "none", "mean"])


@each_reduction
@pytest.mark.parametrize("name", ["L1Loss", "MSELoss"])
def test_a_reduction_may_come_first(name, reduction, recwarn):
    loss, expected = getattr(sf.nn, name)(reduction), getattr(torch.nn, name)(reduction=reduction)
    assert not recwarn
    torch.testing.assert_close(loss(INPUT, TARGET), expected(INPUT, TARGET))


@each_reduction
@pytest.mark.parametrize("weight", [None, WEIGHT], ids=["plain", "weighted"])
def test_bce_takes_every_frameworks_order(weight, reduction):
    expected = functional.binary_cross_entropy_with_logits(
        INPUT, TARGET, weight, reduction=reduction, pos_weight=POSITIVE
    )
    for loss in (
        sf.nn.BCEWithLogitsLoss(weight, reduction, POSITIVE),
        sf.nn.BCEWithLogitsLoss(weight, reduction, pos_weight=POSITIVE),
        sf.nn.BCEWithLogitsLoss(reduction, weight, POSITIVE),
        sf.nn.BCEWithLogitsLoss(weight, None, None, reduction, POSITIVE),
    ):
        torch.testing.assert_close(loss(INPUT, TARGET), expected)


@pytest.mark.parametrize("name", ["L1Loss", "MSELoss", "BCEWithLogitsLoss"])
@pytest.mark.parametrize("flags", [(), (False,), (True,), (None, False), (None, None, "sum")])
def test_torchs_forms_still_work(name, flags):
    arguments = (None, *flags) if name == "BCEWithLogitsLoss" else flags
    found = getattr(sf.nn, name)(*arguments).reduction
    assert type(found) is str and found == getattr(torch.nn, name)(*arguments).reduction


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: sf.nn.MSELoss("total"), ValueError),
        (lambda: sf.nn.MSELoss("sum", reduction="mean"), TypeError),
        (lambda: sf.nn.L1Loss("sum", False), TypeError),
        (lambda: sf.nn.L1Loss(None, "sum"), TypeError),
        (lambda: sf.nn.BCEWithLogitsLoss(None, "sum", POSITIVE, pos_weight=WEIGHT), TypeError),
        (lambda: sf.nn.BCEWithLogitsLoss(None, None, torch.tensor(3.0)), TypeError),
    ],
)
def test_a_mixture_of_forms_is_refused(make, error):
    with pytest.raises(error, match="reduction"):
        make()


@pytest.mark.parametrize(("flag", "word"), [(False, "none"), (True, "tanh")])
def test_gelu_takes_a_flag(flag, word):
    assert torch.equal(sf.nn.GELU(flag)(INPUT), functional.gelu(INPUT, approximate=word))
