"""LSTM, GRU, RNN, CTC, conv1d and dropout for JAX, on CUDA kernels where there is a GPU."""

import importlib as _importlib
import typing as _typing

from jax_seqops import compat, interop
from jax_seqops._conv.api import causal_conv1d, conv1d, conv_transpose1d
from jax_seqops._conv.geometry import conv1d_output_lengths
from jax_seqops._core import extension as _extension
from jax_seqops._ctc.api import ctc_align, ctc_greedy_decode, ctc_loss
from jax_seqops._dropout.api import dropout
from jax_seqops._rnn.api import gru, lstm, rnn
from jax_seqops._rnn.weights import RNNWeights, init_rnn, init_state
from jax_seqops._scan.api import explain_scan, scan

__all__ = [
    "RNNWeights",
    "causal_conv1d",
    "compat",
    "conv1d",
    "conv1d_output_lengths",
    "conv_transpose1d",
    "ctc_align",
    "ctc_greedy_decode",
    "ctc_loss",
    "dropout",
    "explain_scan",
    "gru",
    "init_rnn",
    "init_state",
    "interop",
    "lstm",
    "rnn",
    "scan",
]

# An exported or cached program calls the handlers without tracing an op, so register them now.
_extension.load_failure()

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Any:
        """Flax is optional and slow to import, so its modules load on first use."""
        if name in ("linen", "nnx"):
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
