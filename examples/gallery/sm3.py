"""SM3-II (Anil et al., 2019): Adagrad with one accumulator for each row and one for each column."""

import stepfuse as sf


@sf.rule(state={"rows": sf.State(axis=-1), "columns": sf.State(axis=-2), "elements": sf.State()})
def sm3(param, grad, state, *, lr=0.1, eps=1e-30):
    if param.ndim < 2:
        squares = state.elements = state.elements + grad * grad
    else:
        squares = sf.minimum(state.rows, state.columns) + grad * grad
        state.rows, state.columns = sf.max(squares, axis=-1), sf.max(squares, axis=-2)
    return param - lr * grad / sf.sqrt(squares + eps)
