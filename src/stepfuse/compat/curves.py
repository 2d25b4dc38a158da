"""The shapes of schedule that both frameworks have."""

from __future__ import annotations

import math


def cosine(start: float, end: float, progress: float) -> float:
    """Half a cosine wave from `start` to `end`, as progress goes from 0 to 1. It rises again after."""
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def polynomial(start: float, end: float, step: float, steps: int, power: float, cycle: bool) -> float:
    """A power curve from `start` to `end`. With `cycle`, it stretches each time that it runs out."""
    if cycle:
        steps *= max(1, math.ceil(step / steps))
    return (start - end) * (1 - min(step, steps) / steps) ** power + end
