"""Checkpoints of the first layout still load. Each was saved after three steps of a recorded case."""

import pytest
import torch
from support.recorded import DATA, FILES, Replay, tensor

from stepfuse.compat import mindspore, paddle


@pytest.mark.parametrize(
    ("framework", "name"), [("mindspore", "Adam-dynamic_groups"), ("paddle", "AdamW-warmup")]
)
def test_a_saved_file_continues_the_recorded_run(framework, name):
    (case,) = (case for case in FILES[framework]["optimizers"] if case["id"] == name)
    replay, saved = Replay(framework, case), torch.load(DATA / f"{framework}_v1.pt", weights_only=True)
    replay.optimizer.load_state_dict(saved)
    for param, record in zip(replay.params, case["expected"][2]):
        param.data.copy_(tensor(record))
    for step in range(3, 6):
        replay.step(step)
        replay.check(step)

    saved["param_groups"][0]["stepfuse_format"] = 99
    with pytest.raises(ValueError, match="Upgrade stepfuse"):
        replay.optimizer.load_state_dict(saved)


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
