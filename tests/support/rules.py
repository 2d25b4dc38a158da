"""Rules with totals, shared state, library calls and shaped state, each beside its transcription."""

import torch

import stepfuse as sf


@sf.rule(state={"m": sf.State(), "reach": sf.State(lambda floor: floor, shared=True)})
def with_totals(param, grad, state, *, lr=0.5, floor=0.25):
    state.m = 0.5 * state.m + grad
    mean = sf.total(state.m) / sf.total(param.size)
    spread = sf.sqrt(sf.total((state.m - mean) ** 2) + sf.total(sf.max(param) ** 2))
    state.reach = 0.5 * state.reach + spread
    return param - lr * (state.m - mean) / state.reach


def with_totals_by_hand(weights, steps_of_grads, rates):
    weights, moments, reach = [w.detach().double() for w in weights], {}, 0.25
    for grads in steps_of_grads:
        busy = [index for index, grad in enumerate(grads) if grad is not None]
        for index in busy:
            moments[index] = 0.5 * moments.get(index, 0) + grads[index].double()
        everything = torch.cat([moments[index].flatten() for index in busy])
        peaks = sum(weights[index].max() ** 2 for index in busy)
        reach = 0.5 * reach + ((everything - everything.mean()).square().sum() + peaks).sqrt()
        for index in busy:
            weights[index] = weights[index] - rates[index] * (moments[index] - everything.mean()) / reach
    return weights, reach


def inverse(matrix, damping):
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    return torch.linalg.inv(matrix + damping * identity)


@sf.rule(
    state={
        "gram": sf.State(shape=lambda param: (param.shape[1], param.shape[1])),
        "inverse": sf.State(0.125, shape=lambda shape: (shape[1],) * 2),
        "rows": sf.State(1.0, axis=-1),
    }
)
def with_calls(param, grad, state, *, lr=0.1, every=2):
    state.gram = 0.5 * state.gram + grad.T @ grad / param.shape[0]
    if state.step % every == 0:
        state.inverse = sf.call(inverse, state.gram, 1 + 1 / state.step, batched=True)
    direction = grad @ state.inverse
    state.rows = state.rows + sf.mean(direction * direction, axis=-1)
    return param - lr * direction / sf.sqrt(state.rows) / (1 + sf.norm(direction) / sf.norm(grad))


def with_calls_by_hand(weight, grads):
    weight, gram, rows = weight.detach().double(), 0.0, 1.0
    kept = torch.full((weight.shape[1],) * 2, 0.125, dtype=torch.float64)
    for step, grad in enumerate((grad.double() for grad in grads), 1):
        gram = 0.5 * gram + grad.T @ grad / len(grad)
        if step % 2 == 0:
            kept = inverse(gram, 1 + 1 / step)
        direction = grad @ kept
        rows = rows + direction.square().mean(-1, keepdim=True)
        weight = weight - 0.1 * direction / rows.sqrt() / (1 + direction.norm() / grad.norm())
    return weight
