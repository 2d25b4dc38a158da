"""Stochastic gradient Langevin dynamics (Welling and Teh, 2011): the weights sample `exp(-loss / T)`."""

import stepfuse as sf


@sf.rule
def sgld(param, grad, state, *, lr=1e-3, temperature=1.0, seed=0):
    return param - lr * grad + sf.sqrt(2 * lr * temperature) * sf.randn(seed)
