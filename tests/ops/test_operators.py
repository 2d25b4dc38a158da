"""`stepfuse.ops` against MindSpore's recorded results and against the formulas in float64."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from support.recorded import FILES

from stepfuse import ops

# Half a unit in the last place for 16-bit stores, with a little room for the float32 arithmetic before them.
TOLERANCES = {"float16": 1.01 * 2**-11, "bfloat16": 1.01 * 2**-8, "float32": 1e-6, "float64": 1e-14}
every_dtype = pytest.mark.parametrize("dtype", TOLERANCES)


def arrays(xp, dtype, *shapes):
    random = np.random.default_rng(len(shapes))
    return [xp.make(random.normal(size=shape), dtype) for shape in shapes]


def assert_close(xp, found, expected, dtype):
    tolerance = TOLERANCES[dtype]
    np.testing.assert_allclose(xp.read(found), expected, rtol=tolerance, atol=min(tolerance, 1e-6))


@pytest.mark.parametrize("case", FILES["mindspore"]["ops"], ids=lambda case: case["id"])
def test_recorded(xp, case):
    inputs = {
        name: xp.make(np.reshape(value["data"], value["shape"]), value["dtype"])
        if isinstance(value, dict)
        else value
        for name, value in case["inputs"].items()
    }
    getattr(ops, case["op"])(*inputs.values())
    for name, expected in case["expected"].items():
        np.testing.assert_allclose(
            xp.read(inputs[name]).ravel(), expected["data"], case["rtol"], case["atol"]
        )


@every_dtype
@pytest.mark.parametrize(("momentum", "nesterov"), [(0.75, False), (0.75, True), (0.0, True)])
@pytest.mark.parametrize("shape", [(), (1,), (0, 3), (5, 13)])
def test_momentum(xp, dtype, momentum, nesterov, shape):
    weight, grad, accum = given = arrays(xp, dtype, shape, shape, shape)
    w, g, a = map(xp.read, given)
    assert ops.apply_momentum(weight, grad, accum, xp.make([0.25], dtype), momentum, nesterov, 0.3) is weight
    a = momentum * a + 0.3 * g
    assert_close(xp, accum, a, dtype)
    assert_close(xp, weight, w - 0.25 * (0.3 * g + momentum * a if nesterov else a), dtype)
    assert (xp.read(grad) == g).all()


@every_dtype
def test_power_sign(xp, dtype):
    var, average, grad = given = arrays(xp, dtype, 67, 67, 67)
    grad[:3] = 0
    w, m, g = map(xp.read, given)
    ops.apply_power_sign(var, average, grad, 0.2, xp.make(1.5), np.float32(0.5), 0.6)
    m = 0.6 * m + 0.4 * g
    assert_close(xp, average, m, dtype)
    assert_close(xp, var, w - 0.2 * np.exp(0.75 * np.sign(g) * np.sign(m)) * g, dtype)


@every_dtype
@pytest.mark.parametrize("shape", [(), (1,), (9,), (4, 1), (3, 1, 9), (3, 4, 9)])
def test_assign_add(xp, dtype, shape):
    data, value = arrays(xp, dtype, (3, 4, 9), shape)
    expected = xp.read(data) + xp.read(value)
    ops.assign_add(data, value)
    assert_close(xp, data, expected, dtype)


def lars(w, v, g, lr, decay):
    g = 0.5 * g
    norms = np.linalg.norm(w), np.linalg.norm(g)
    if decay > 0 and min(norms) > 0:
        lr = lr * 0.3 * norms[0] / (norms[1] + decay * norms[0] + 0.1)
    v = 0.8 * v + lr * (g + decay * w)
    return w - v, v


@every_dtype
@pytest.mark.parametrize("masters", [False, True])
def test_lars(xp, dtype, masters):
    shapes, rates, decays = [(7, 9), (5,), (1,), (4,), (6,)], [0.5, 0.25, 1, 2, 0.75], [0.2, 0, 0.4, 0.1, 0.3]
    wide = "float32" if masters and "16" in dtype else dtype
    params, velocities = arrays(xp, dtype, *shapes), arrays(xp, wide, *shapes, 1)[:-1]
    grads = arrays(xp, dtype, *shapes, 1, 1)[:-2]
    params[3][...], grads[4][...] = 0, 0
    weights = [xp.make(xp.read(param) * 1.001, wide) for param in params] if masters else params
    expected = [
        lars(*map(xp.read, row[:3]), *row[3:]) for row in zip(weights, velocities, grads, rates, decays)
    ]
    scalars = 0.8, xp.make([0.3], "float64"), 0.1, 0.5
    ops.lars_momentum(
        params, velocities, xp.make(rates), grads, decays, *scalars, weights if masters else None
    )
    for param, weight, velocity, (w, v) in zip(params, weights, velocities, expected):
        assert_close(xp, weight, w, wide)
        assert_close(xp, velocity, v, wide)
        assert (xp.read(param) == xp.read(xp.make(xp.read(weight), dtype))).all()


def test_lars_with_masters_for_some_tensors(xp):
    params, master = [xp.make([1.0, 1.0], "bfloat16"), xp.make([1.0, 1.0])], xp.make([1.0, 1.0])
    grads, velocities = [xp.make([1, 2], "bfloat16"), xp.make([1, 2])], [xp.make([0, 0]), xp.make([0, 0])]
    for _ in range(64):
        ops.lars_momentum(params, velocities, 2**-12, grads, 0.0, 0.0, 1.0, master_params=[master, None])
    assert xp.read(params[0]).tolist() == xp.read(params[1]).tolist() == [1 - 2**-6, 1 - 2**-5]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"grad": ((3,),)}, ValueError, r"grad has shape \(3,\)"),
        ({"grad": ((1,),)}, ValueError, r"grad has shape \(1,\)"),
        ({"accum": ((3, 2),)}, ValueError, "accum has shape"),
        ({"weight": ((1, 3),)}, ValueError, "weight has"),
        ({"accum": ((2, 3), "float64")}, TypeError, "accum has dtype float64"),
        ({"grad": ((2, 3), "float16")}, TypeError, "grad has dtype float16"),
        ({"grad": ((2, 3), "int32")}, TypeError, "grad has dtype int32"),
        ({"lr": ((2,),)}, ValueError, "lr has shape"),
        ({"momentum": ((2, 3),)}, ValueError, "momentum has shape"),
        ({"grad": 1.0}, TypeError, "grad is a float"),
        ({"accum": None}, TypeError, "accum is a NoneType"),
        ({"lr": "0.1"}, TypeError, "lr='0.1'"),
        ({"use_nesterov": 0.5}, TypeError, "use_nesterov"),
    ],
)
def test_bad_arguments_write_nothing(xp, change, error, message):
    good = {name: xp.make(np.ones((2, 3))) for name in ("weight", "grad", "accum")}
    bad = {n: xp.make(np.ones(v[0]), *v[1:]) if isinstance(v, tuple) else v for n, v in change.items()}
    with pytest.raises(error, match=message):
        ops.apply_momentum(**{**good, "lr": 0.1, "momentum": 0.9, **bad})
    assert all((xp.read(array) == 1).all() for array in good.values())


def test_one_element_tensors_are_checked_like_any_other(xp):
    with pytest.raises(TypeError, match="grad has dtype float64"):
        ops.apply_power_sign(xp.make([1]), xp.make([1]), xp.make([1], "float64"), 0.1, 1, 1, 0.9)


@pytest.mark.parametrize(("data", "value"), [((3,), (2, 3)), ((1,), (3,)), ((2, 1), (3,)), ((3,), (1, 3))])
def test_assign_add_never_broadcasts_data(xp, data, value):
    data = xp.make(np.ones(data))
    with pytest.raises(ValueError, match=r"data has shape .* cannot broadcast"):
        ops.assign_add(data, xp.make(np.ones(value)))
    assert (xp.read(data) == 1).all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda make, a: a["grads"].__setitem__(1, make([1, 1, 1])), ValueError, r"grads\[1\] has shape"),
        (lambda make, a: a["grads"].pop(), ValueError, "grads has 1 entries"),
        (lambda make, a: a.update(weight_decays=[0.1]), ValueError, "weight_decays has 1 entries"),
        (lambda make, a: a.update(learning_rates=make([1, 2, 3])), ValueError, "learning_rates has 3"),
        (lambda make, a: a.update(learning_rates=[1, make([1, 2])]), ValueError, r"learning_rates\[1\] has"),
        (lambda make, a: a.update(mu=make([1, 2])), ValueError, "mu has shape"),
        (lambda make, a: a.update(params=a["params"][0]), TypeError, "Give a list"),
        (lambda make, a: a.update(params=a["params"][:1] * 2), ValueError, "share memory"),
        (lambda make, a: a.update(grads=a["params"][::-1]), ValueError, "share memory"),
        (lambda make, a: a.update(master_params=a["params"]), ValueError, "share memory"),
        (lambda make, a: a.update(master_params=[None, make([1, 1], "float16")]), TypeError, "master_params"),
        (lambda make, a: a.update(master_params=[None, make([1])]), ValueError, r"master_params\[1\] has"),
    ],
)
def test_a_fault_in_any_lars_tensor_leaves_all_alone(xp, change, error, message):
    lists = {name: [xp.make([1, 1]), xp.make([1, 1])] for name in ("params", "velocities", "grads")}
    written = [*lists["params"], *lists["velocities"]]
    arguments = {**lists, "learning_rates": [1, 1], "weight_decays": [0.1, 0.1], "mu": 0.9, "lars_coeff": 1}
    change(xp.make, arguments)
    with pytest.raises(error, match=message):
        ops.lars_momentum(**arguments)
    assert all((xp.read(array) == 1).all() for array in written)


def test_inside_a_compiled_function():
    @torch.compile(backend="aot_eager")
    def twice(data):
        ops.assign_add(data, data * 2)
        return data + 1

    data = torch.ones(3)
    assert [twice(data).tolist() for _ in range(2)] == [[4.0] * 3, [10.0] * 3]


def test_torch_is_not_imported():
    code = "import sys, numpy, stepfuse as sf; sf.ops.assign_add(numpy.ones(2), 1); print(list(sys.modules))"
    assert "'torch'" not in subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120)


def test_lars_takes_any_ordered_collection():
    params = torch.nn.ParameterList([torch.tensor([3.0, 4.0])])
    velocities = (torch.zeros(2) for _ in params)
    ops.lars_momentum(params.parameters(), velocities, [1.0], params, [1.0], mu=0.9, lars_coeff=0.5)
    assert params[0].tolist() == [1.5, 2.0]
