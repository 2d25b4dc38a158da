"""Checkpoints of the first layout still load. Each was saved after three steps of a recorded case."""

import pytest
import torch
from support.recorded import DATA, FILES, Replay, tensor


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

    saved["param_groups"][0]["stepfuse_format"] += 1
    with pytest.raises(ValueError, match="Upgrade stepfuse"):
        replay.optimizer.load_state_dict(saved)
