"""Scratch memory stays near plain JAX's, and the means to that change no result."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import memory_cases
import numpy as np
import pytest
from op_cases import CASES
from rnn_cases import check_layer, random_masks, random_state, run, weights, with_nan_padding
from support import (
    assert_close,
    assert_equal,
    check_against_float64,
    normal,
    on_gpu,
    random_cotangents,
    with_gradients,
)

import jax_seqops as so
from jax_seqops._conv import kernels, reference
from jax_seqops._core import pieces
from jax_seqops._core.overrides import override

PROBLEMS = {
    "many rows": (memory_cases.recurrent, "lstm", 10**6, 4, 8),
    "many rows of one unit": (memory_cases.recurrent, "gru", 10**6, 4, 1, 1),
    "many layers": (memory_cases.recurrent, "lstm", 1, 8, 16, 16, 32_768),
    "many tiny layers": (memory_cases.recurrent, "gru", 1, 4, 3, 3, 70_000),
    "many label sets": (memory_cases.label_sets, 256, 500, 5000, 30),
    "long filter": (memory_cases.convolution, 1, 1_250_000, 1, 2, 511),
    "many filters": (memory_cases.convolution, 8, 4096, 256, 8, 3, 1, 64),
    "many masks": (memory_cases.dropout_samples, 64, 2**21),
}


@pytest.mark.gpu
@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("name", PROBLEMS)
def test_scratch_memory(name, train):
    make, *sizes = PROBLEMS[name]
    memory_cases.check_scratch(make(*sizes), train)


@pytest.mark.gpu
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_instances_take_turns_in_a_small_workspace(monkeypatch, cell):
    monkeypatch.setattr(pieces, "SCRATCH_BYTES", 0)
    members = [weights(cell, 3, 6, seed, bidirectional=True) for seed in range(301)]
    params = jax.tree.map(lambda *w: np.stack(w), *members)
    masks = jax.tree.map(
        lambda *m: jnp.array(np.stack(m)), *(random_masks(3, 5, s) for s in range(301))
    )
    state = jax.tree.map(lambda s: normal(2, 301, *s.shape), random_state(members[0], 3))

    def layers(*args, implementation):
        one = functools.partial(run, precision="highest", implementation=implementation)
        return jax.vmap(one)(*args, **masks)

    check_against_float64(layers, (params, normal(1, 301, 3, 5, 3), state), "cuda", "highest")


@pytest.mark.parametrize("format", ["highest", *on_gpu("bfloat16")])
@pytest.mark.parametrize(
    "cell, hidden", [("lstm", 1), ("gru", 1), ("gru", 2), ("rnn", 3), ("gru", 4)]
)
def test_layers_narrower_than_a_block(primitives, cell, hidden, format):
    check_layer(primitives, format, cell, 700, 5, hidden, inputs=3, bidirectional=True)


@pytest.mark.parametrize("name", ["gru", "conv", "ctc", "dropout"])
@pytest.mark.parametrize("axes", [(0, None, None), (None, None, 0)], ids=str)
def test_slices_that_share_their_input_run_in_pieces(monkeypatch, primitives, name, axes):
    case = CASES[name]
    monkeypatch.setattr(pieces, "SCRATCH_BYTES", 2 * case.arguments()[1].nbytes)
    stacked = jax.tree.map(lambda *a: np.stack(a), *(case.arguments(seed) for seed in range(5)))
    args = [f if a is None else s for f, s, a in zip(case.arguments(), stacked, axes, strict=True)]

    def step(implementation):
        losses = jax.vmap(case.loss(implementation), axes)
        return jax.jit(jax.value_and_grad(lambda *a: (losses(*a) ** 2).sum(), (0, 1)))(*args)

    assert_close(step(primitives), step("xla"), 3e-5)


@pytest.mark.parametrize("softmax", [True, False])
def test_label_sets_over_the_same_logits(primitives, softmax):
    labels = np.array([[[4, 4, 9], [7, 0, 0]], [[1, 2, 1], [8, 8, 8]], [[3, 3, 3], [-5, 6, 6]]])
    counts, frames = np.array([[3, 1], [3, 3], [2, 0]]), np.array([[9, 7], [8, 3], [9, 0]])
    logits = with_nan_padding(normal(0, 2, 10, 11), [9, 7])
    logits[0, 2, 5] = -np.inf

    def over_sets(function, implementation):
        one = functools.partial(
            function, blank=-1, apply_softmax=softmax, implementation=implementation
        )
        return lambda x: jax.vmap(one, (None, 0, 0, 0))(x, labels, frames, counts)

    loss = functools.partial(so.ctc_loss, zero_infinity=True)
    cotangent = normal(1, 3, 2)
    assert_close(
        *(with_gradients(over_sets(loss, i), (logits,), cotangent) for i in (primitives, "xla")),
        3e-5,
    )
    found, expected = (jax.jit(over_sets(so.ctc_align, i))(logits) for i in (primitives, "xla"))
    assert_equal(found[0], expected[0])
    np.testing.assert_allclose(found[1], expected[1], rtol=1e-5)
    assert "f32[3,2,10,11]" not in str(jax.make_jaxpr(over_sets(loss, primitives))(logits))


class PlainKernels(kernels.Kernels):
    """Stands in for the kernels off a GPU."""

    def copied_per_position(self):
        return 40

    def _forward(self, inputs, kernel, steps):
        config = dataclasses.replace(self.config, transposed=False, activation=None, steps=steps)
        masks = {"lengths": self.input_lengths, "out_lengths": self.output_lengths}
        inputs = jnp.pad(inputs, ((0, 0), (0, steps), (0, 0)))
        y = reference.convolution(config, x=inputs, kernel=kernel, starts=self.starts, **masks)["y"]
        return y[:, :steps]

    def cross(self, x, steps, *, transposed, bias=None, activation=None, save=False):
        if transposed:
            inputs = jnp.zeros((x.shape[0], steps, self.kernel.shape[1] * self.config.groups))
            (y,) = jax.vjp(lambda n: self._forward(n, self.kernel, x.shape[1]), inputs)[1](x)
        else:
            y = self._forward(x, self.kernel, steps)
        y = y if bias is None else y + bias[None, None]
        y = reference.numerics.zero_padding(
            y, self.input_lengths if transposed else self.output_lengths
        )
        return [reference.ACTIVATIONS[activation](y), y][: 1 + save]

    def weight_gradients(self, inputs, outputs):
        pull_back = jax.vjp(lambda k: self._forward(inputs, k, outputs.shape[1]), self.kernel)[1]
        return *pull_back(outputs), reference.numerics.zero_padding(
            outputs, self.output_lengths
        ).sum((0, 1))


@pytest.mark.parametrize("inputs, groups", [(1, 1), (6, 2)])
@pytest.mark.parametrize(
    "function, options",
    [
        (so.conv1d, {"activation": "gelu"}),
        (so.conv1d, {"stride": 3, "dilation": 2, "padding": (19, 4), "lengths": [150, 0, 61]}),
        (so.conv_transpose1d, {"stride": 2, "padding": 3, "lengths": [150, 7, 61]}),
        (so.causal_conv1d, {"resets": normal(3, 3, 150) > 1.5, "lengths": [150, 99, 1]}),
    ],
    ids=["plain", "strided", "transposed", "resets"],
)
def test_a_convolution_in_segments(monkeypatch, primitives, function, options, inputs, groups):
    monkeypatch.setattr(pieces, "SCRATCH_BYTES", 3500)
    if primitives is None:
        monkeypatch.setattr(kernels, "Dense", PlainKernels)
        monkeypatch.setattr(kernels, "FewChannels", PlainKernels)
    channels = [inputs, 2][:: -1 if function is so.conv_transpose1d else 1]
    args = normal(0, 3, 150, channels[0]), normal(1, 7, inputs // groups, 2), normal(2, channels[1])

    def layer(implementation):
        how = {"groups": groups, "precision": "highest", "implementation": implementation}
        return lambda *args: function(*args, **options, **how)

    cotangents = random_cotangents(layer("xla"), args)
    with override(handlers_on_any_platform=True):
        assert "stablehlo.while" in jax.jit(layer("cuda")).lower(*args).as_text()
        found = with_gradients(layer("cuda"), args, cotangents)
    assert_close(found, with_gradients(layer("xla"), args, cotangents), 3e-5)
