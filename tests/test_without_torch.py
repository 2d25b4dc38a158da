"""With no torch and no compiler on the path, arrays still work and the rest says what to install."""

import os
import subprocess
import sys
import textwrap

SCRIPT = """
    import sys

    class NoTorch:
        def find_spec(self, name, path=None, target=None):
            if name.partition(".")[0] in ("torch", "triton"):
                raise ModuleNotFoundError(name, name=name)

    sys.meta_path.insert(0, NoTorch())
    import numpy as np, stepfuse as sf

    weight = np.ones(3, np.float32)
    sf.Stepper(sf.rules.sgd, [weight], lr=0.5).step([np.ones(3, np.float32)])
    sf.ops.assign_add(weight, np.ones(3, np.float32))
    assert weight.tolist() == [1.5] * 3 and "1 pass" in sf.explain(sf.rules.adam)
    for name in ("optim", "nn", "distributed", "compat"):
        try:
            getattr(sf, name).paddle
        except ImportError as error:
            assert "pip install '.[torch]'" in str(error), error
        else:
            raise AssertionError(name)
"""


def test_arrays_work_and_torch_only_names_say_which_extra_to_install():
    environment = {"PATH": "", "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(SCRIPT)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
