"""The built-in update rules. Pass one to `Stepper`, `from_rule` or `explain`, or call it from your own."""

from stepfuse.rules.adaptive import adadelta, adagrad, rmsprop
from stepfuse.rules.descent import asgd, sgd
from stepfuse.rules.layerwise import lamb, lars
from stepfuse.rules.moments import adam, adamax, adamw, nadam, radam, sparse_adam
from stepfuse.rules.signs import lion, power_sign, rprop

__all__ = [
    "adadelta",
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
    "rprop",
    "sgd",
    "sparse_adam",
]
