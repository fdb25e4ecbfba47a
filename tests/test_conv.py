import itertools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from rnn_cases import with_nan_padding
from support import (
    FORMATS,
    assert_close,
    assert_equal,
    check_against_float64,
    check_finite_differences,
    handlers_in,
    lowered_for_cuda,
    normal,
    on_gpu,
    random_cotangents,
    with_gradients,
)

import jax_seqops as so
from jax_seqops._core.overrides import override

# name: (steps, channels in, channels out, taps, options)
SHAPES = {
    "dense": (150, 72, 136, 3, {"padding": (1, 1), "activation": "gelu"}),
    "strided": (77, 40, 24, 5, {"stride": 2, "padding": (2, 3)}),
    "taps in whole strides": (131, 112, 144, 6, {"groups": 2, "stride": 3, "padding": (4, 1)}),
    "stride and dilation": (90, 8, 16, 4, {"stride": 4, "dilation": 6, "padding": (7, 0)}),
    "stride past the kernel": (50, 16, 8, 2, {"stride": 5}),
    "grouped": (
        40,
        30,
        18,
        7,
        {"groups": 3, "dilation": 2, "padding": (12, 0), "activation": "silu"},
    ),
    "audio": (700, 1, 64, 10, {"stride": 5}),
    "depthwise": (130, 130, 130, 31, {"groups": 130, "padding": (15, 15)}),
    "depthwise causal": (65, 64, 64, 4, {"groups": 64, "padding": (3, 0), "activation": "silu"}),
    "depthwise strided": (
        65,
        7,
        7,
        5,
        {"groups": 7, "stride": 2, "dilation": 3, "padding": (2, 9)},
    ),
    "depthwise on tensor cores": (
        600,
        72,
        72,
        33,
        {"groups": 72, "dilation": 2, "padding": (40, 3), "activation": "silu"},
    ),
    "depthwise wide stride": (200, 12, 12, 20, {"groups": 12, "stride": 2, "padding": (3, 1)}),
    "stereo": (90, 2, 20, 5, {"stride": 2, "dilation": 3, "padding": (4, 1), "activation": "gelu"}),
    "depthwise dilated": (
        70,
        12,
        12,
        3,
        {"groups": 12, "dilation": 3, "padding": (1, 8), "activation": "gelu"},
    ),
    "depthwise padded past its taps": (80, 8, 8, 9, {"groups": 8, "padding": (11, 10)}),
    "depthwise of even width": (256, 8, 8, 10, {"groups": 8, "dilation": 2, "padding": (9, 9)}),
    "one span": (
        257,
        48,
        48,
        7,
        {"groups": 3, "dilation": 5, "padding": (17, 13), "activation": "silu"},
    ),
    "interleaved, in chunks of channels": (1101, 4, 320, 8, {"padding": (2, 1)}),
    "interleaved phases": (2301, 4, 32, 12, {"stride": 2, "padding": (5, 4)}),
    "interleaved, to few outputs": (700, 32, 12, 9, {"groups": 2, "activation": "silu"}),
    "narrow, with many tiles to a block": (40_000, 16, 16, 7, {"dilation": 3, "padding": (9, 9)}),
    "narrow, 48 channels": (300, 48, 48, 7, {"padding": (3, 3), "activation": "silu"}),
    "narrow groups": (1100, 32, 128, 41, {"groups": 8, "stride": 4, "padding": (21, 20)}),
    "narrow input": (333, 4, 320, 8, {}),
    "narrow input of 12": (700, 12, 64, 15, {"padding": (7, 7)}),
    "narrow output": (900, 32, 1, 7, {"stride": 3, "padding": (3, 3)}),
    "depthwise multiplier": (33, 6, 18, 3, {"groups": 6}),
}


def arguments(steps, inputs, outputs, taps, groups=1, dtype=np.float32, batch=4):
    kernel = normal(2, taps, inputs // groups, outputs, scale=(taps * inputs / groups) ** -0.5)
    return normal(1, batch, steps, inputs, dtype=dtype), kernel, normal(3, outputs)


def ragged(steps):
    return np.array([steps, 0, steps * 2 // 3, 1])


def random_shape(seed):
    rng = np.random.default_rng(seed)
    groups, taps, stride, dilation = (
        int(rng.choice(v)) for v in ([1, 1, 2, 5], [1, 2, 3, 6], [1, 1, 2, 3], [1, 2, 4])
    )
    inputs, outputs = (groups * int(rng.choice([1, 1, 3, 8, 20])) for _ in range(2))
    steps = (taps - 1) * dilation + int(rng.integers(3, 70))
    return steps, inputs, outputs, taps, {"groups": groups, "stride": stride, "dilation": dilation}


@pytest.mark.parametrize("name", SHAPES)
def test_each_row_matches_numpy_alone(implementation, name):
    *sizes, options = SHAPES[name]
    (x, kernel, bias), lengths = arguments(*sizes, options.get("groups", 1)), ragged(sizes[0])
    y = so.conv1d(
        with_nan_padding(x, lengths),
        kernel,
        bias,
        lengths=lengths,
        precision="highest",
        implementation=implementation,
        **options,
    )
    rows = [
        oracle.conv(row[:n], kernel, bias, **options) for row, n in zip(x, lengths, strict=True)
    ]
    assert_close(y, oracle.padded(rows, y.shape[1]), 1e-5)
    geometry = {key: options[key] for key in ("stride", "dilation", "padding") if key in options}
    assert so.conv1d_output_lengths(lengths, sizes[3], **geometry).tolist() == list(map(len, rows))


@pytest.mark.parametrize("format", ["highest", *on_gpu("float32", "float16", "bfloat16")])
@pytest.mark.parametrize("name", SHAPES)
def test_gradients(primitives, name, format):
    (*sizes, options), (dtype, precision, *_) = SHAPES[name], FORMATS[format]
    (x, *weights), lengths = arguments(*sizes, options.get("groups", 1), dtype), ragged(sizes[0])

    def function(*args, implementation):
        return so.conv1d(
            *args, lengths=lengths, precision=precision, implementation=implementation, **options
        )

    check_against_float64(function, (with_nan_padding(x, lengths), *weights), primitives, format)


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_match_lax(primitives, seed):
    *sizes, options = random_shape(seed)
    args, padding = arguments(*sizes, options["groups"])[:2], ["same", "VALID"][seed % 2]
    activation = [None, "relu"][seed % 3 == 0]

    def ours(x, kernel):
        return so.conv1d(
            x,
            kernel,
            padding=padding,
            activation=activation,
            precision="highest",
            implementation=primitives,
            **options,
        )

    def theirs(x, kernel):
        y = jax.lax.conv_general_dilated(
            x,
            kernel,
            [options["stride"]],
            padding.upper(),
            None,
            [options["dilation"]],
            ("NWC", "WIO", "NWC"),
            options["groups"],
            precision="highest",
        )
        return jax.nn.relu(y) if activation else y

    cotangent = random_cotangents(ours, args)
    found = with_gradients(ours, args, cotangent)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_close(found, with_gradients(theirs, args, cotangent), 3e-5)


@pytest.mark.parametrize("seed", range(10))
def test_transposed(primitives, seed):
    steps, inputs, outputs, taps, options = random_shape(seed + 50)
    options |= {
        "padding": seed % 2,
        "output_padding": seed % max(options["stride"], options["dilation"]),
    }
    x, lengths = normal(1, 4, steps, inputs), ragged(steps)
    kernel, bias = normal(2, taps, outputs // options["groups"], inputs), normal(3, outputs)

    def function(*args, implementation):
        return so.conv_transpose1d(
            *args, lengths=lengths, precision="highest", implementation=implementation, **options
        )

    y, _ = check_against_float64(
        function, (with_nan_padding(x, lengths), kernel, bias), primitives, "highest"
    )
    rows = [
        oracle.conv_transpose(row[:n], kernel, bias, **options)
        for row, n in zip(x, lengths, strict=True)
    ]
    assert len(rows[0]) == y.shape[1]
    assert_close(y, oracle.padded(rows, y.shape[1]), 1e-5)


def test_float64_gradient_matches_finite_differences():
    options = {"stride": 2, "padding": 1, "groups": 2, "activation": "gelu", "lengths": ragged(9)}
    check_finite_differences(lambda *a: so.conv1d(*a, **options), arguments(9, 4, 6, 3, 2))


@pytest.mark.parametrize("function", [so.conv1d, so.conv_transpose1d])
@pytest.mark.parametrize("groups", [1, 8])
def test_channels_first_and_unbatched(implementation, function, groups):
    x, kernel, bias = arguments(20, 8, 8, 3, groups)
    options = {
        "stride": 2,
        "groups": groups,
        "precision": "highest",
        "implementation": implementation,
    }
    y = function(x, kernel, bias, **options)
    assert_close(
        function(x.swapaxes(1, 2), kernel.T, bias, channels_first=True, **options),
        y.swapaxes(1, 2),
        1e-6,
    )
    assert_close(function(x[1], kernel, bias, lengths=20, **options), y[1], 1e-6)


@pytest.mark.parametrize("taps, dilation", [(1, 1), (5, 256), (31, 7), (128, 1), (128, 3)])
def test_depthwise_at_any_width(primitives, taps, dilation):
    def function(*args, implementation):
        return so.conv1d(
            *args, groups=24, dilation=dilation, padding="CAUSAL", implementation=implementation
        )

    check_against_float64(
        function, arguments(1100, 24, 24, taps, 24, jnp.bfloat16, 2), primitives, "bfloat16"
    )


def stream_in_numpy(x, kernel, bias, state, lengths, resets, **options):
    size, rows, states = state.shape[1], [], []
    for row, past, length, cuts in zip(x, state, lengths, resets, strict=True):
        rows.append(np.zeros((x.shape[1], len(bias))))
        for t in range(length):
            window = np.concatenate([0 * past if cuts[t] else past, row[t : t + 1]])
            rows[-1][t], past = (
                oracle.conv(window, kernel, bias, **options)[0],
                window[len(window) - size :],
            )
        states.append(past)
    return np.stack(rows), np.stack(states)


@pytest.mark.parametrize("with_state", [False, True])
@pytest.mark.parametrize(
    "steps, channels, groups",
    [(63, 3, 3), (65, 7, 1), (129, 130, 130), (20, 16, 2), (30, 8, 8), (30, 2, 1)],
)
def test_causal_with_resets(primitives, steps, channels, groups, with_state):
    x, kernel, bias = arguments(steps, channels, channels, 4, groups)
    state, lengths = normal(4, 4, 6, channels) * with_state, ragged(steps)
    resets = np.random.default_rng(0).random((4, steps)) < 0.1
    options = {"dilation": 2, "groups": groups, "activation": "silu"}

    def function(*args, implementation):
        return so.causal_conv1d(
            *args,
            lengths=lengths,
            resets=resets,
            precision="highest",
            implementation=implementation,
            **options,
        )

    args = (with_nan_padding(x, lengths), kernel, bias, state)[: 3 + with_state]
    found, _ = check_against_float64(function, args, primitives, "highest")
    assert_close(found, stream_in_numpy(x, kernel, bias, state, lengths, resets, **options), 1e-5)


@pytest.mark.parametrize("groups", [1, 8])
def test_any_chunking_equals_one_call(implementation, groups):
    x, kernel, bias = arguments(12, 8, 8, 3, groups)
    options = {
        "dilation": 2,
        "groups": groups,
        "precision": "highest",
        "implementation": implementation,
    }
    state, chunks = None, []
    for start, end in itertools.pairwise([0, 1, 2, 2, 9, 12]):
        y, state = so.causal_conv1d(x[:, start:end], kernel, bias, state, **options)
        chunks.append(y)
    assert_close(
        (np.concatenate(chunks, 1), state), so.causal_conv1d(x, kernel, bias, **options), 1e-6
    )


def test_packing_keeps_the_weight_gradient(implementation):
    x, kernel, _ = arguments(10, 8, 8, 4, 8, batch=2)

    def gradient(x, resets):
        return jax.grad(
            lambda k: (
                so.causal_conv1d(
                    x,
                    k,
                    groups=8,
                    resets=resets,
                    precision="highest",
                    implementation=implementation,
                )[0]
                ** 2
            ).sum()
        )(kernel)

    assert_close(gradient(x.reshape(1, 20, 8), np.arange(20)[None] == 10), gradient(x, None), 1e-5)


def test_stacked_convolutions_ignore_padding(implementation):
    x, kernel, bias = arguments(20, 8, 8, 3)
    options = {"padding": 1, "stride": 2}

    def stack(x, lengths):
        for _ in range(2):
            x = so.conv1d(
                x,
                kernel,
                bias,
                lengths=lengths,
                precision="highest",
                implementation=implementation,
                **options,
            )
            lengths = so.conv1d_output_lengths(lengths, 3, **options)
        return x

    assert_close(stack(x, [20, 9, 3, 0])[1, :3], stack(x[1, :9], 9), 1e-5)


def test_a_wrong_traced_length_spoils_only_its_row(implementation):
    x, kernel, bias = arguments(9, 8, 8, 3)
    function = jax.jit(
        lambda n: so.conv1d(x, kernel, bias, lengths=n, implementation=implementation)
    )
    y = function(np.array([9, -1, 10, 4]))
    assert np.isnan(y[1:3]).all()
    assert_equal(y[::3], function(np.array([9, 0, 0, 4]))[::3])
    assert jax.jit(lambda n: so.conv1d_output_lengths(n, 3))(np.array([9, -1])).tolist() == [7, -1]


def test_an_empty_batch(implementation):
    assert so.conv1d(*arguments(9, 4, 6, 3, batch=0), implementation=implementation).shape == (
        0,
        7,
        6,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("groups", [1, 64])
def test_more_than_2_to_the_31_elements(groups):
    tail, kernel, bias = arguments(64, 64, 64, 3, groups, jnp.bfloat16, batch=1)

    @jax.jit
    def far_end(tail):
        x = jnp.zeros((33, 2**20, 64), tail.dtype).at[-1:, -64:].set(tail)
        return so.conv1d(x, kernel, bias, groups=groups, implementation="cuda")[-1, -62:]

    assert_close(far_end(tail), oracle.conv(tail[0], kernel, bias, groups=groups), 1e-2)


@pytest.mark.parametrize(
    "sizes, options, handlers",
    [
        ((21, 64, 256, 3), {"stride": 4, "padding": 1}, []),
        ((21, 64, 256, 3), {"dilation": 2}, ["conv_dense"]),
        ((21, 64, 256, 3), {"lengths": ragged(21)}, ["conv_dense"]),
        ((21, 64, 256, 3), {"activation": "relu"}, ["conv_dense"]),
        ((21, 64, 128, 3), {}, ["conv_dense"]),
        ((7, 8, 8, 4), {"groups": 8, "dilation": 2, "activation": "silu"}, []),
        ((4, 8, 8, 4), {"groups": 8, "padding": (0, 1)}, []),
        ((6, 8, 8, 4), {"groups": 8}, ["conv_depthwise"]),
        ((40, 1, 64, 10), {"stride": 5}, ["conv_shallow"]),
        ((40, 3, 64, 12), {}, ["conv_dense"]),
        ((60, 1, 64, 40), {}, ["conv_dense", "conv_windows"]),
    ],
)
def test_xla_takes_over_only_as_documented(sizes, options, handlers):
    args = arguments(*sizes, options.get("groups", 1), jnp.bfloat16)

    def function(*args, implementation=None):
        return so.conv1d(*args, implementation=implementation, **options)

    assert handlers_in(lowered_for_cuda(function, *args)) == handlers
    assert handlers_in(lowered_for_cuda(lambda *a: function(*a, implementation="cuda"), *args))
    if not handlers:
        with override(handlers_on_any_platform=True):
            found = function(*args)
        assert_close(found, function(*args, implementation="xla"), 1e-2)


def test_an_extension_that_cannot_fuse_the_activation_refuses_the_call():
    def loss(*args):
        return so.conv1d(*args, groups=8, activation="silu").sum()

    text = lowered_for_cuda(jax.grad(loss), *arguments(20, 8, 8, 4, 8, jnp.bfloat16))
    (call,) = (
        line for line in text.splitlines() if "@jax_seqops_conv_depthwise_weights_v1" in line
    )
    assert 'activation = "silu"' in call and "stride =" not in call
