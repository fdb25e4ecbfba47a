"""What holds for several converters alike."""

import dataclasses
import subprocess
import sys

import numpy as np
import pytest
from rnn_cases import weights

from jax_seqops import interop

pytestmark = pytest.mark.usefixtures("other_frameworks_settings")


@pytest.mark.parametrize("export", [interop.to_torch, interop.to_cudnn])
def test_what_the_target_cannot_hold_is_refused(export):
    with pytest.raises(ValueError, match="reset_after=False"):
        export(weights("gru", 5, 6, reset_after=False))
    with pytest.raises(ValueError, match="peepholes"):
        export([dataclasses.replace(weights("lstm", 5, 6)[0], peephole=np.ones((1, 3, 6)))])


def test_no_framework_is_imported_until_it_is_used():
    frameworks = {"torch", "flax", "keras", "onnx", "optax"}
    code = f"import sys, jax_seqops; assert not {frameworks} & set(sys.modules)"
    code += "; jax_seqops.nnx.LSTM, jax_seqops.linen.LSTM"
    assert subprocess.run([sys.executable, "-P", "-c", code]).returncode == 0
