"""Names are optional wherever no option reads them."""

import pytest
import torch
from support.optimizers import assert_same, parameters, train

from stepfuse.compat import mindspore, paddle

MAKERS = {
    "mindspore.Adam": lambda params: mindspore.Adam(params, weight_decay=0.1),
    "mindspore.LazyAdam": mindspore.LazyAdam,
    "mindspore.Momentum": lambda params: mindspore.Momentum(params, 0.1, 0.9),
    "paddle.AdamW": lambda params: paddle.AdamW(parameters=params),
    "paddle.LarsMomentum": lambda params: paddle.LarsMomentum(0.1, 0.9, parameter_list=params),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
@pytest.mark.parametrize("wrap", [list, tuple, iter])
def test_plain_parameters_train_as_named_ones_do(make, wrap):
    plain, named = parameters([(3,), (2, 2)]), parameters([(3,), (2, 2)])
    train(make(wrap(plain)), plain, 3)
    train(make(list(zip("ab", named))), named, 3)
    assert_same(plain, named)
    assert not torch.equal(plain[0], parameters([(3,)])[0])
