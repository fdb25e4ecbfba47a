"""LSTM, GRU, RNN, CTC, conv1d and dropout for JAX, on CUDA kernels where there is a GPU."""

import importlib as _importlib
import typing as _typing

from jax_seqops import compat, interop
from jax_seqops._conv.api import conv1d, conv_transpose1d
from jax_seqops._conv.causal import causal_conv1d, causal_conv_transpose1d
from jax_seqops._conv.geometry import conv1d_output_lengths, conv_transpose1d_output_lengths
from jax_seqops._core import extension as _extension
from jax_seqops._ctc.api import ctc_align, ctc_greedy_decode, ctc_loss
from jax_seqops._decode.api import Hypotheses, ctc_beam_search
from jax_seqops._decode.model import LanguageModel
from jax_seqops._dropout.api import dropout
from jax_seqops._optimisers import matrix_mask
from jax_seqops._rnn.api import gru, lstm, rnn, rnn_step
from jax_seqops._rnn.weights import RNNWeights, init_rnn, init_state
from jax_seqops._scan.api import explain_scan, scan
from jax_seqops._storing import export_checks

__all__ = [
    "Hypotheses",
    "LanguageModel",
    "RNNWeights",
    "causal_conv1d",
    "causal_conv_transpose1d",
    "compat",
    "conv1d",
    "conv1d_output_lengths",
    "conv_transpose1d",
    "conv_transpose1d_output_lengths",
    "ctc_align",
    "ctc_beam_search",
    "ctc_greedy_decode",
    "ctc_loss",
    "dropout",
    "explain_scan",
    "export_checks",
    "gru",
    "init_rnn",
    "init_state",
    "interop",
    "lstm",
    "matrix_mask",
    "rnn",
    "rnn_step",
    "scan",
]

# An exported or cached program calls the handlers without tracing an op, so register them now.
_extension.load_failure()

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Any:
        """Flax and Equinox are optional and slow to import, so their modules load when used."""
        if name in ("equinox", "linen", "nnx"):
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
