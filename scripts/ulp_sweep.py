"""Measures the error of the compiled float32 functions, in units in the last place, against float64.

python scripts/ulp_sweep.py              # all 2**32 bit patterns
python scripts/ulp_sweep.py --step 101   # every 101st
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

import torch

import stepfuse as sf

# Each is written once, for stepfuse and for torch. The compiler has shorter code for the last two.
FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "exp": lambda xp, x: xp.exp(x),
    "log": lambda xp, x: xp.log(x),
    "tanh": lambda xp, x: xp.tanh(x),
    "erf": lambda xp, x: xp.erf(x),
    "expm1": lambda xp, x: xp.expm1(x),
    "log1p": lambda xp, x: xp.log1p(x),
    "exp(-abs(x))": lambda xp, x: xp.exp(-abs(x)),
    "log1p(exp(-abs(x)))": lambda xp, x: xp.log1p(xp.exp(-abs(x))),
}
_BATCH = 1 << 16


def ulps(found: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """The error in units of float32's spacing at the exact value. A wrong infinity or NaN is infinite."""
    binade = (exact.view(torch.int64) & (0x7FF << 52)).view(torch.float64)
    error = (found.double() - exact).abs() / (binade.clamp(2.0**-126, 2.0**127) * 2.0**-23)
    agree = (found.isinf() & (found == exact.float())) | (found.isnan() & exact.isnan())
    return error.nan_to_num(torch.inf, torch.inf).masked_fill(agree, 0.0)


def sweep(name: str, step: int) -> tuple[float, float]:
    """The largest error over every `step`-th bit pattern, and an input that has it."""
    function = FUNCTIONS[name]
    compiled = sf.kernel(lambda x: function(sf, x))
    worst = (0.0, 0.0)
    for start in range(-(2**31), 2**31, _BATCH * step):
        x = torch.arange(start, min(start + _BATCH * step, 2**31), step).int().view(torch.float32)
        error, index = ulps(compiled(x), function(torch, x.double())).max(0)
        if error > worst[0]:
            worst = (error.item(), x[index].item())
    return worst


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the float32 functions' error in ulps.")
    parser.add_argument("names", nargs="*", metavar="function", help=f"any of {', '.join(FUNCTIONS)}")
    parser.add_argument("--step", type=int, default=1, help="visit every step-th bit pattern")
    options = parser.parse_args()
    if options.step < 1 or not set(options.names) <= set(FUNCTIONS):
        parser.error(f"give a step of at least 1, and functions among {', '.join(FUNCTIONS)}")
    print("| function | largest error, ulps | at |\n|---|---|---|")
    for name in options.names or FUNCTIONS:
        error, x = sweep(name, options.step)
        print(f"| `{name}` | {error:.2f} | {x:.9g} |", flush=True)


if __name__ == "__main__":
    main()
