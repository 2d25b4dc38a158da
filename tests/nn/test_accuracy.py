"""The float32 functions stay within the bounds that docs/layers.md states."""

import math
import runpy
from pathlib import Path

import pytest
import torch

import stepfuse as sf

SWEEP = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "ulp_sweep.py"))
BOUNDS = {
    "exp": 1.1,
    "log": 1.0,
    "tanh": 2.6,
    "erf": 1.3,
    "expm1": 1.8,
    "log1p": 1.6,
    "exp(-abs(x))": 1.1,
    "log1p(exp(-abs(x)))": 2.1,
}


def test_the_measure_counts_steps_and_wrong_specials():
    found = torch.tensor([1 + 2.0**-22, 2.0**-149, math.inf, math.inf, math.nan, 1.0, math.nan])
    exact = torch.tensor([1.0, 0.0, 1e39, 1.0, 1.0, math.nan, math.nan], dtype=torch.float64)
    assert SWEEP["ulps"](found, exact).tolist() == [2, 1, 0, math.inf, math.inf, math.inf, 0]


@pytest.mark.parametrize("name", SWEEP["FUNCTIONS"])
def test_error_in_ulps(name):
    error, x = SWEEP["sweep"](name, 4099)
    assert 0.4 < error <= BOUNDS[name], x


@pytest.mark.parametrize("name", SWEEP["FUNCTIONS"])
def test_ends_of_the_ranges(name):
    function = SWEEP["FUNCTIONS"][name]
    sizes = torch.tensor(
        [0, 2.0**-149, 2.0**-126, 1, 4, 10, 87.3365, 88.72283, 103.972, 3.4e38, math.inf, math.nan]
    )
    x = torch.cat([sizes, sizes.nextafter(sizes * 2), sizes.nextafter(sizes / 2)])
    x = torch.cat([x, -x])
    found = sf.kernel(lambda x: function(sf, x))(x)
    assert SWEEP["ulps"](found, function(torch, x.double())).max() <= BOUNDS[name]
