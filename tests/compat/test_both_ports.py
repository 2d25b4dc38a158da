"""What both ports do alike: names are optional, and a tensor setting stays the caller's own."""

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


def two_groups(params):
    return [{"params": [param]} for param in params]


@pytest.mark.parametrize(
    "make",
    [
        lambda params, setting: paddle.Adam(0.1, setting, parameters=two_groups(params)),
        lambda params, setting: mindspore.Momentum(two_groups(params), setting, 0.9),
    ],
)
def test_a_tensor_setting_is_restored_and_still_read_after_a_load(make):
    def train(resume):
        params, setting = [torch.nn.Parameter(torch.ones(2)) for _ in range(2)], torch.tensor(0.5)
        optimizer = make(params, setting)
        for step in range(4):
            setting.mul_(0.5)
            for param in params:
                param.grad = torch.tensor([1.0, step - 2.0])
            optimizer.step()
            if resume and step == 1:
                saved, setting = optimizer.state_dict(), torch.tensor(0.5)
                optimizer = make(params, setting)
                optimizer.load_state_dict(saved)
        return torch.stack(params)

    assert torch.equal(train(resume=True), train(resume=False))
