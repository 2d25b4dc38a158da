"""Checks the operators on a real framework's tensors. It runs outside CI, in that framework's environment.

Run: python tests/ops/real_frameworks.py paddle|mindspore
"""

import sys
import unittest

import numpy as np

import stepfuse as sf

raises = unittest.TestCase().assertRaisesRegex


def check_updates(parameter, tensor, read, dtypes):
    for dtype in dtypes:
        weight, accum, grad = parameter([1, 2, 4], dtype), tensor([2, 2, 2], dtype), tensor([1, 0, -1], dtype)
        sf.ops.apply_momentum(weight, grad, accum, tensor([0.5], dtype), 0.5)
        assert (read(weight), read(accum)) == ([0, 1.5, 4], [2, 1, 0]), dtype
        sf.ops.assign_add(weight, grad)
        sf.Stepper(sf.rules.sgd, [weight], lr=2.0).step([grad])
        assert read(weight) == [-1, 1.5, 5], dtype

        weight, master = parameter([3, 4], dtype), tensor([3, 4], "float64")
        velocities, grads = [tensor([0, 0], "float64")], [tensor([3, 4], dtype)]
        sf.ops.lars_momentum([weight], velocities, [1.0], grads, [1.0], 0.9, 0.5, master_params=[master])
        assert read(weight) == read(master) == [1.5, 2], dtype

        first, second = parameter([1, 1], dtype), parameter([2, 2], dtype)
        zeros = [tensor([0, 0], dtype), tensor([0, 0], dtype)]
        sf.ops.lars_momentum([first, second], zeros, tensor([1, 2], "float32"), grads * 2, 0.0, 0.9, 0.5)
        assert (read(first), read(second)) == ([-2, -3], [-4, -6]), dtype


def check_paddle():
    import paddle

    def tensor(values, dtype):
        return paddle.to_tensor(values, "float32").astype(dtype)

    def parameter(values, dtype):
        return paddle.base.framework.EagerParamBase.from_tensor(tensor(values, dtype))

    dtypes = ("float16", "bfloat16", "float32", "float64")
    check_updates(parameter, tensor, lambda value: value.astype("float32").tolist(), dtypes)

    matrix = tensor([[1, 2], [3, 4]], "float32")
    sf.ops.assign_add(matrix.t()[1:], np.array([10, 20], np.float32))
    assert matrix.tolist() == [[1, 12], [3, 24]]

    weight = parameter([1, 2], "float32")
    loss = (weight * weight).sum()
    sf.ops.assign_add(weight, 1.0)
    with raises(RuntimeError, "inplace"):
        loss.backward()


def check_mindspore():
    import mindspore as ms

    def tensor(values, dtype):
        return ms.Tensor(np.array(values, np.float32)).astype(getattr(ms, dtype))

    def parameter(values, dtype):
        return ms.Parameter(tensor(values, dtype))

    dtypes = ("float16", "bfloat16", "float32", "float64")
    check_updates(parameter, tensor, lambda value: (value.float() + 0).asnumpy().tolist(), dtypes)

    matrix = tensor([[1, 2], [3, 4]], "float32") * 1
    for view in (matrix.T, matrix[1:]):
        with raises(ValueError, "exports a copy"):
            sf.ops.assign_add(view, 1.0)
    assert sf.ops.assign_add(np.zeros((2, 2), np.float32), matrix.T).tolist() == [[1, 3], [2, 4]]


if __name__ == "__main__":
    {"paddle": check_paddle, "mindspore": check_mindspore}[sys.argv[1]]()
    assert "torch" not in sys.modules
    print(f"{sys.argv[1]} tensors are updated in place, with NumPy {np.__version__}")
