"""A pickle names a class, a rule or a function by its module, and the release's modules still answer."""

import json
import pickle
from pathlib import Path

import pytest

import stepfuse as sf

NAMES = json.loads((Path(__file__).parent / "data" / "public_names_0.2.0.json").read_text())


@pytest.mark.parametrize("module", NAMES)
def test_a_released_name_unpickles_as_todays_object(module):
    public = sf
    for part in module.split(".")[1:]:
        if part in ("compat", "mindspore", "paddle", "ops", "optim", "rules"):
            public = getattr(public, part)
    for name in NAMES[module]:
        assert pickle.loads(f"c{module}\n{name}\n.".encode()) is getattr(public, name)
