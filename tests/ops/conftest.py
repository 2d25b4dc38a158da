import ml_dtypes
import numpy as np
import pytest
import torch


class Library:
    """Makes one library's arrays, and reads them back as float64."""

    def __init__(self, name):
        self.name = name

    def make(self, values, dtype="float32"):
        if self.name == "torch":
            return torch.tensor(np.asarray(values, np.float64)).to(getattr(torch, dtype))
        return np.array(values, np.float64).astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)

    def read(self, array):
        return array.detach().double().numpy().copy() if self.name == "torch" else array.astype(np.float64)


@pytest.fixture(params=["numpy", "torch"])
def xp(request):
    return Library(request.param)
