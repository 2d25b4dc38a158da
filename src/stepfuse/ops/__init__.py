"""In-place operators on NumPy, torch, Paddle and MindSpore arrays.

They take float16, bfloat16, float32 and float64. A scalar is a number or a one-element array. Every argument
is checked before anything is written, and autograd does not see the update.
"""

from stepfuse.ops.lars import lars_momentum
from stepfuse.ops.single import apply_momentum, apply_power_sign, assign_add

__all__ = ["apply_momentum", "apply_power_sign", "assign_add", "lars_momentum"]
