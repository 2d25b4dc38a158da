"""The built-in update rules. Pass one to `Stepper`, `from_rule` or `explain`, or call it from your own."""

from stepfuse.rules.adaptive import adadelta, adagrad, rmsprop, rowwise_adagrad
from stepfuse.rules.descent import asgd, sgd
from stepfuse.rules.layerwise import lamb, lars
from stepfuse.rules.matrices import adafactor
from stepfuse.rules.moments import adam, adamax, adamw, nadam, radam, sparse_adam
from stepfuse.rules.signs import lion, power_sign, rprop

__all__ = [
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "asgd",
    "lamb",
    "lars",
    "lion",
    "nadam",
    "power_sign",
    "radam",
    "rmsprop",
    "rowwise_adagrad",
    "rprop",
    "sgd",
    "sparse_adam",
]
