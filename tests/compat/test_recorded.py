"""Every number that the real frameworks computed, also across a checkpoint, a copy and a pickle."""

import copy
import io
import pickle

import pytest
import torch
from support.recorded import DATA, FILES, Replay, build, tensor

from stepfuse import compat


def cases(section):
    return [
        pytest.param(name, case, id=f"{name}-{case['id']}") for name in FILES for case in FILES[name][section]
    ]


@pytest.mark.parametrize(("framework", "case"), cases("optimizers"))
def test_optimizer_resumed_midway(framework, case):
    whole, resumed = Replay(framework, case), Replay(framework, case)
    for step in range(3):
        whole.step(step)
        whole.check(step)
    file = io.BytesIO()
    torch.save(whole.optimizer.state_dict(), file)
    file.seek(0)
    resumed.optimizer.load_state_dict(torch.load(file, weights_only=True))
    for target, source in zip(resumed.params, whole.params):
        target.data.copy_(source)
    others = [resumed, copy.deepcopy(whole), pickle.loads(pickle.dumps(whole))]
    for step in range(3, 6):
        for replay in (whole, *others):
            replay.step(step)
        whole.check(step)
        assert all(torch.equal(a, b) for other in others for a, b in zip(other.params, whole.params))


@pytest.mark.parametrize(("framework", "case"), cases("schedules"))
def test_schedule(framework, case):
    module = getattr(compat, framework)
    schedule = getattr(module, case["class"])(**build(module, case["kwargs"]))
    for step, expected in enumerate(case["values"]):
        if framework == "mindspore":
            assert schedule(step) == schedule(torch.tensor(step)) == pytest.approx(expected, 2e-5, 2e-6)
            continue
        assert schedule() == pytest.approx(expected, 1e-9, 1e-12)
        saved = schedule.state_dict()
        schedule = getattr(module.lr, case["class"])(**build(module, case["kwargs"]))
        schedule.set_state_dict(saved)
        schedule.step()


def test_every_export_has_a_recorded_case():
    for framework, file in FILES.items():
        seen = {case["class"] for section in ("optimizers", "schedules") for case in file[section]}
        rest = {name for name in getattr(compat, framework).__all__ if name not in seen}
        others = {"lr", "LRScheduler", "LearningRateSchedule", "LazyAdam"}
        assert {name for name in rest - others if not name.startswith(("Clip", "AdaSum"))} == set()


@pytest.mark.parametrize(
    ("framework", "name"), [("mindspore", "Adam-dynamic_groups"), ("paddle", "AdamW-warmup")]
)
def test_a_saved_file_continues_the_recorded_run(framework, name):
    """Each file has the first layout, and was saved after three steps."""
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
