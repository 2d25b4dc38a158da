"""Replays what MindSpore and Paddle computed, as kept in tests/data."""

import json
from pathlib import Path

import torch

from stepfuse import compat

DATA = Path(__file__).parents[1] / "data"
FILES = {name: json.loads((DATA / f"{name}.json").read_text()) for name in ("mindspore", "paddle")}


def tensor(record):
    return torch.tensor(record["data"], dtype=getattr(torch, record["dtype"])).reshape(record["shape"])


def gradient(record, shape):
    if "indices" not in record:
        return tensor(record)
    rows = record["indices"]
    rows = torch.tensor(rows["data"] if isinstance(rows, dict) else rows, dtype=torch.int64)
    return torch.sparse_coo_tensor(rows[None], tensor(record["values"]), shape, check_invariants=True)


def build(module, value):
    """A constructor's argument, with its tags made into objects."""
    if not isinstance(value, dict):
        return value
    if "$tensor" in value:
        return torch.tensor(value["$tensor"])
    if "$by_name" in value:
        return lambda name: value["$by_name"][name]
    kind = value.get("$schedule") or value.get("$clip")
    if kind:
        return getattr(module, kind)(**build(module, value["kwargs"]))
    return {key: build(module, item) for key, item in value.items()}


class Replay:
    """One optimizer case, ready for its first step."""

    def __init__(self, framework, case, **keywords):
        module = getattr(compat, framework)
        self.case = case
        named = {record["name"]: torch.nn.Parameter(tensor(record)) for record in case["params"]}
        self.params = list(named.values())
        given = list(named.items())
        if case["groups"]:
            given = [
                {**build(module, group), "params": [(name, named[name]) for name in group["params"]]}
                for group in case["groups"]
            ]
        kwargs = build(module, case["kwargs"])
        self.scheduler = None
        if framework == "mindspore":
            kwargs["params"] = given
        else:
            kwargs["parameter_list" if case["class"] == "LarsMomentum" else "parameters"] = given
            self.scheduler = kwargs["learning_rate"] if callable(kwargs.get("learning_rate")) else None
        self.optimizer = getattr(module, case["class"])(**kwargs, **keywords)

    def step(self, number):
        for param, record in zip(self.params, self.case["grads"][number]):
            param.grad = gradient(record, param.shape)
        self.optimizer.step()
        if self.scheduler is not None:
            self.scheduler.step()

    def check(self, number):
        tolerance = {name: self.case[name] for name in ("rtol", "atol")}
        for index, param in enumerate(self.params):
            torch.testing.assert_close(param.data, tensor(self.case["expected"][number][index]), **tolerance)
            if "expected_ax" in self.case:
                expected = tensor(self.case["expected_ax"][number][index])
                torch.testing.assert_close(self.optimizer.state[param]["ax"], expected, **tolerance)
