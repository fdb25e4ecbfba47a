"""The NNX, Linen and Equinox modules' shared parts."""

# Pickled modules name their options' classes as these.
from jax_seqops._modules.convolution import ConvOptions
from jax_seqops._modules.recurrent import CallOptions

__all__ = ["CallOptions", "ConvOptions"]
