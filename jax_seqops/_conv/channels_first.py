"""The kernels that read and write `[B, C, T]` as it lies.

The op itself is always channels last. Its transpositions and those here cancel in XLA.
"""

import dataclasses
from typing import Any

import jax

from jax_seqops._conv.kernels import Dense, Depthwise, Kernels
from jax_seqops._core import extension
from jax_seqops._core.layout import Result

# A warp of the depthwise kernels takes only one channel.
_LEAST_DEPTHWISE_CHANNELS = 8


class _ChannelsFirst(Kernels):
    def _call(
        self,
        handler: str,
        x: jax.Array,
        others: list[Any],
        results: list[Result | None],
        **attributes: Any,
    ) -> list[Any]:
        # A transposed pass with a stride writes a few positions of each channel at a time.
        scatters = attributes.get("transposed", False) and self.config.stride > 1

        def is_swapped(result: Result | None) -> bool:
            return result is not None and not result.shared and not scatters

        outputs = super()._call(
            handler,
            x.swapaxes(1, 2),
            [a.swapaxes(1, 2) if isinstance(a, jax.Array) else a for a in others],
            [
                dataclasses.replace(r, shape=r.shape[::-1]) if r and is_swapped(r) else r
                for r in results
            ],
            input_channels_first=not scatters,
            output_channels_first=True,
            # Given "bands", an extension that knows no channels first would run without it.
            groups=self.config.groups,
            bands=None,
            **attributes,
        )
        pairs = zip(outputs, results, strict=True)
        return [y.swapaxes(1, 2) if is_swapped(result) else y for y, result in pairs]


class _Narrow(_ChannelsFirst, Dense):
    channels_first = True


class _Depthwise(_ChannelsFirst, Depthwise):
    def weight_blocks(self) -> int:
        taps, _, channels = self.kernel.shape
        return extension.kernels().conv_channels_first_weight_blocks(taps, channels)


def without_transposing(ours: Kernels) -> Kernels:
    """`ours`, or what replaces them. `docs/convolution.md` states this rule."""
    config, (taps, _, outputs) = ours.config, ours.kernel.shape
    if not config.channels_first:
        return ours
    if isinstance(ours, Depthwise):
        if config.transposed or outputs < _LEAST_DEPTHWISE_CHANNELS or config.stride > 1:
            return ours
        fits = extension.kernels().conv_fits_channels_first_depthwise
        suits = fits(taps, config.stride, config.dilation, config.padding)
        return _Depthwise(**vars(ours)) if suits else ours
    narrow = _Narrow(**vars(ours))
    return narrow if narrow.is_all_narrow() else ours
