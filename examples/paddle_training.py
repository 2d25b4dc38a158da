"""Trains one Paddle model twice, with Paddle's AdamW and with stepfuse's, and times the two updates in turn.

Needs paddlepaddle and stepfuse, but not torch. Run: python examples/paddle_training.py
"""

import copy
import statistics
import time

import numpy as np
import paddle
from paddle import nn

import stepfuse as sf

STEPS, WIDTH, CLASSES = 40, 1024, 10


def main() -> None:
    paddle.seed(0)
    random = np.random.default_rng(0)
    teacher = random.normal(size=(64, CLASSES))
    hidden = [layer for _ in range(3) for layer in (nn.Linear(WIDTH, WIDTH), nn.GELU())]
    theirs = nn.Sequential(nn.Linear(64, WIDTH), nn.GELU(), *hidden, nn.Linear(WIDTH, CLASSES))
    ours = copy.deepcopy(theirs)

    optimizer = paddle.optimizer.AdamW(3e-4, parameters=theirs.parameters(), weight_decay=0.01)
    stepper = sf.Stepper(sf.rules.adamw, ours.parameters(), lr=3e-4, weight_decay=0.01)
    runs = {
        "paddle.optimizer.AdamW": (theirs, optimizer.step),
        "stepfuse.Stepper": (ours, lambda: stepper.step([param.grad for param in stepper.params])),
    }

    losses, seconds = {name: [] for name in runs}, {name: [] for name in runs}
    for _ in range(STEPS):
        batch = random.normal(size=(64, 64)).astype(np.float32)
        inputs, labels = paddle.to_tensor(batch), paddle.to_tensor((batch @ teacher).argmax(1))
        for name, (model, update) in runs.items():
            loss = nn.functional.cross_entropy(model(inputs), labels)
            loss.backward()
            start = time.perf_counter()
            update()
            seconds[name].append(time.perf_counter() - start)
            model.clear_gradients()
            losses[name].append(float(loss))

    print(f"Paddle {paddle.__version__}, {sum(int(p.size) for p in ours.parameters()):,} parameters")
    for name in runs:
        step = 1000 * statistics.median(seconds[name])
        print(f"{name:24} loss {losses[name][0]:.4f} -> {losses[name][-1]:.4f}   median step {step:.2f} ms")
    np.testing.assert_allclose(*losses.values(), rtol=1e-3)


if __name__ == "__main__":
    main()
