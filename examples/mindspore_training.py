"""Trains one MindSpore model twice, with its AdamWeightDecay and with the same formula as a stepfuse rule.

The two updates are timed in turn. Needs mindspore and stepfuse, but not torch.
Run: python examples/mindspore_training.py
"""

import statistics
import time

import mindspore as ms
import numpy as np
from mindspore import nn

import stepfuse as sf

STEPS, WIDTH, CLASSES = 40, 1024, 10


@sf.rule(state=("m", "v"))
def adam_weight_decay(param, grad, state, *, lr, beta1=0.9, beta2=0.999, eps=1e-6, weight_decay=0.0):
    state.m = beta1 * state.m + (1 - beta1) * grad
    state.v = beta2 * state.v + (1 - beta2) * grad * grad
    return param - lr * (state.m / (sf.sqrt(state.v) + eps) + weight_decay * param)


def make_model() -> nn.Cell:
    hidden = [layer for _ in range(3) for layer in (nn.Dense(WIDTH, WIDTH), nn.GELU())]
    return nn.SequentialCell(nn.Dense(64, WIDTH), nn.GELU(), *hidden, nn.Dense(WIDTH, CLASSES))


def loss_and_grads(model: nn.Cell):
    def loss(inputs, labels):
        return ms.ops.cross_entropy(model(inputs), labels)

    return ms.value_and_grad(loss, None, model.trainable_params())


def main() -> None:
    ms.set_seed(0)
    random = np.random.default_rng(0)
    teacher = random.normal(size=(64, CLASSES))
    theirs, ours = make_model(), make_model()
    for target, source in zip(ours.trainable_params(), theirs.trainable_params()):
        target.set_data(ms.Tensor(source.asnumpy().copy()))

    optimizer = nn.AdamWeightDecay(theirs.trainable_params(), 1e-4, weight_decay=0.01)
    stepper = sf.Stepper(adam_weight_decay, ours.trainable_params(), lr=1e-4, weight_decay=0.01)
    runs = {
        "nn.AdamWeightDecay": (theirs, loss_and_grads(theirs), optimizer),
        "stepfuse.Stepper": (ours, loss_and_grads(ours), stepper.step),
    }

    losses, seconds = {name: [] for name in runs}, {name: [] for name in runs}
    for _ in range(STEPS):
        batch = random.normal(size=(64, 64)).astype(np.float32)
        inputs, labels = ms.Tensor(batch), ms.Tensor((batch @ teacher).argmax(1), ms.int32)
        for name, (model, differentiate, update) in runs.items():
            loss, grads = differentiate(inputs, labels)
            last = model.trainable_params()[-1]
            grads[0].asnumpy()  # MindSpore queues its work, and reading a tensor waits for it
            start = time.perf_counter()
            update(grads)
            last.asnumpy()
            seconds[name].append(time.perf_counter() - start)
            losses[name].append(float(loss))

    print(f"MindSpore {ms.__version__}, {sum(p.size for p in ours.trainable_params()):,} parameters")
    for name in runs:
        step = 1000 * statistics.median(seconds[name])
        print(f"{name:20} loss {losses[name][0]:.4f} -> {losses[name][-1]:.4f}   median step {step:.2f} ms")
    np.testing.assert_allclose(*losses.values(), rtol=1e-3)


if __name__ == "__main__":
    main()
