"""From a rehearsal of the plain model to the bytes that the fused one holds at each moment."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from stepfuse.forecast.rehearsal import Allocation, Rehearsal
from stepfuse.nn.head.hooks import are_few

# A fused kernel stores a value, and does not compute it again, if its sources are this much larger.
_WORTH_STORING = 1.25


@dataclass
class _Life:
    """The times of an array that the fused model makes too."""

    nbytes: int
    made: int
    freed: int
    reads: list[int]


def _parts_of(gradient: Allocation) -> set[Allocation]:
    """A weight's gradient, with the terms and casts that it was made from. Ours are added up in place."""
    parts, waiting = set(), [gradient]
    while waiting:
        if (own := waiting.pop()) not in parts and math.prod(own.shape) == math.prod(gradient.shape):
            parts.add(own)
            waiting += own.sources or ()
    return parts


class Timeline:
    """Each array has the bytes in use after every operator of the two passes.

    Attributes:
        head_tokens: How many tokens the head is given. With `has_lazy_head`, its logits are left out.
        passing: The sizes of the arrays that are freed within the forward pass.
        in_head: 1 while that head is at work, and 0 otherwise.
        activations: Everything but weights, their gradients and state.
        checkpointed: The same, if each repeated block is computed again in backward.
        evaluation: The same for a forward pass that saves nothing.
        arriving: The weights' gradients, while autograd is still working on them.
        arrived: Those that it has finished.
    """

    def __init__(self, rehearsal: Rehearsal, is_widened: bool) -> None:
        self._turn, self._end = rehearsal.turn, rehearsal.now + 1
        parts = [(param.nbytes, _parts_of(own), whole) for param, own, whole in rehearsal.gradients]
        self.arriving = self._held((size, min(p.made for p in own), whole) for size, own, whole in parts)
        self.arrived = self._held((size, whole + 1, self._end) for size, _, whole in parts)
        gradients = {part for _, own, _ in parts for part in own}
        rest = [own for own in rehearsal.allocations if own not in gradients]
        words = None if rehearsal.head is None else len(rehearsal.head)
        logits = [own for own in rest if own.shape[-1:] == (words,) and len(own.shape) > 1]
        self.head_tokens = max((math.prod(own.shape[:-1]) for own in logits), default=0)
        self.in_head = self._held([(1, logits[0].made, max(logits[-1].reads, default=0))] if logits else [])
        weight = rehearsal.head
        self.has_lazy_head = weight is not None and not are_few(self.head_tokens, weight, is_widened)
        spared = set(logits if self.has_lazy_head else ())
        lives = self._fused(own for own in rest if own not in spared)
        self.passing = [life.nbytes for life in lives if life.freed <= self._turn]
        self.activations = self._held((life.nbytes, life.made, life.freed) for life in lives)
        self.evaluation = self._held(self._forward(life) for life in lives if life.made <= self._turn)
        self.checkpointed = self.activations - sum(self._spared(lives, own) for own in rehearsal.blocks)

    def _held(self, spans: Iterable[tuple[int, int, int]]) -> np.ndarray:
        """Adds up sizes, each with its first and its last moment."""
        changes = np.zeros(self._end + 2, np.int64)
        for size, first, last in spans:
            changes[first] += size
            changes[max(last + 1, first)] -= size
        return np.cumsum(changes)[:-1]

    def _fused(self, allocations: Iterable[Allocation]) -> list[_Life]:
        """Drops the values that stay inside a fused kernel. What they were made from lives on for them."""
        stored: list[_Life] = []
        roots: dict[Allocation, list[_Life]] = {}
        for own in allocations:
            freed = self._end if own.freed is None else own.freed
            found = {id(life): life for source in own.sources or () for life in roots.get(source, ())}
            is_cheaper = _WORTH_STORING * own.nbytes <= sum(life.nbytes for life in found.values())
            if own.sources is None or own.feeds_library or is_cheaper:
                stored.append(_Life(own.nbytes, own.made, freed, list(own.reads)))
                roots[own] = stored[-1:]
                continue
            roots[own] = list(found.values())
            for life in roots[own]:
                life.freed = max(life.freed, freed)
                life.reads += own.reads
        return stored

    def _forward(self, life: _Life) -> tuple[int, int, int]:
        return life.nbytes, life.made, max((t for t in life.reads if t <= self._turn), default=life.made)

    def _spared(self, lives: list[_Life], block: range) -> np.ndarray:
        """What one block saves for itself, from its last use in forward until its turn in backward."""
        saved = [
            life
            for life in lives
            if life.made in block and life.freed > self._turn and self._forward(life)[2] in block
        ]
        again = min((t for life in saved for t in life.reads if t > self._turn), default=self._turn)
        return self._held((life.nbytes, self._forward(life)[2] + 1, again - 1) for life in saved)
