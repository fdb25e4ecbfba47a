"""The convolution modules against Flax's own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from rnn_cases import with_nan_padding
from support import assert_close, normal

import jax_seqops as so

pytestmark = pytest.mark.usefixtures("other_frameworks_settings")

X, KEY, MASK = normal(0, 3, 11, 4), jax.random.key(0), normal(1, 4, 4, 6) > 0
PLAIN = [
    {},
    {"strides": 2, "feature_group_count": 2},
    {"strides": None, "kernel_dilation": None, "input_dilation": None, "mask": MASK},
    {"padding": "CAUSAL", "kernel_dilation": (2,), "strides": 3},
    {"padding": "CIRCULAR", "kernel_dilation": 5},
    {"padding": "REFLECT", "strides": 2, "use_bias": False},
    {"padding": "SAME_LOWER"},
    {"padding": [(-2, 7)], "strides": 2},
    {"padding": [(6, -1)], "input_dilation": 3, "strides": 2, "feature_group_count": 2},
]
TRANSPOSED = [
    {},
    *({"strides": s, "padding": p} for s in (2, 3, 6) for p in ("SAME", "VALID", "CIRCULAR")),
    {"strides": 3, "padding": "CIRCULAR", "transpose_kernel": True},
    {"strides": (2,), "kernel_dilation": (3,), "transpose_kernel": True, "use_bias": False},
    {"strides": 2, "padding": [(5, -1)], "mask": MASK},
]
CASES = [*(("Conv", o) for o in PLAIN), *(("ConvTranspose", o) for o in TRANSPOSED)]
every_case = pytest.mark.parametrize("kind, options", CASES, ids=range(len(CASES)))


def nnx_pair(kind, options):
    options = options | {"bias_init": nnx.initializers.normal(1)}
    makers = getattr(so.nnx, f"{kind}1d"), getattr(nnx, kind)
    return [make(4, 6, (4,), rngs=nnx.Rngs(0), **options) for make in makers]


@every_case
def test_parameters_and_results_are_flaxs(kind, options):
    ours, theirs = nnx_pair(kind, options)
    assert_close(*jax.jit(lambda x: (ours(x), theirs(x)))(X), 1e-5)
    ours, theirs = (
        m(6, (4,), **options) for m in (getattr(so.linen, f"{kind}1d"), getattr(linen, kind))
    )
    assert_close(*(jax.jit(m.init_with_output)(KEY, X) for m in (ours, theirs)), 1e-5)


@every_case
def test_each_row_is_convolved_as_if_alone(kind, options):
    (ours, theirs), lengths = nnx_pair(kind, options), np.array([11, 6, 0])
    if (kind, options.get("padding"), options.get("strides")) == ("Conv", None, 2):
        with pytest.raises(ValueError, match="differ from row to row"):
            ours(X, lengths=lengths)
        return
    y = jax.jit(lambda x, n: ours(x, lengths=n))(with_nan_padding(X, lengths), lengths)
    alone = jax.jit(lambda x: theirs(x))(X[1, :6])
    assert ours.output_lengths(lengths).tolist() == [y.shape[1], len(alone), 0]
    assert_close(y[1, : len(alone)], alone, 1e-5)
    assert not y[1, len(alone) :].any() and not y[2].any()


@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_any_batch_axes(kind):
    ours, theirs = nnx_pair(kind, {"strides": 2, "padding": 1})
    for x in (X[0], np.stack([X, -X])):
        assert_close(ours(x), theirs(x), 1e-5)
    assert_close(
        ours(x, lengths=[[11] * 3, [11, 4, 11]])[1, 1], ours(-X, lengths=[11, 4, 11])[1], 1e-5
    )


@pytest.mark.parametrize("kind", ["Conv1d", "ConvTranspose1d"])
def test_one_module_trains_and_streams(kind):
    module = getattr(so.nnx, kind)(4, 6, 5, 2, padding="CAUSAL", rngs=nnx.Rngs(0))
    twin = getattr(so.linen, kind)(6, 5, 2, padding="CAUSAL")
    variables = {"params": nnx.to_pure_dict(nnx.state(module))}
    states = module.initialize_carry((3, 4)), twin.initialize_carry(KEY, (3, 4))
    for call, state in zip((module, functools.partial(twin.apply, variables)), states, strict=True):
        first, state = call(X[:, :3], state)
        assert_close((first, state), call(X[:, :3], return_state=True), 1e-5)
        assert_close(np.concatenate([first, call(X[:, 3:], state)[0]], 1), call(X), 1e-5)
        y = call(X, resets=np.broadcast_to(np.arange(11) == 4, (3, 11)))
        assert_close(y, np.concatenate([call(X[:, :4]), call(X[:, 4:])], 1), 1e-5)


def test_dtypes_follow_flaxs():
    options = {"dtype": jnp.bfloat16, "preferred_element_type": jnp.float32, "use_bias": False}
    ours, theirs = nnx_pair("Conv", options)
    assert ours(X).dtype == jnp.float32
    assert_close(ours(X), theirs(X), 1e-5)

    def doubled(arrays, dtype):
        return [2 * array for array in arrays]

    assert_close(*(module(X) for module in nnx_pair("Conv", {"promote_dtype": doubled})), 1e-5)


@pytest.mark.parametrize(
    "options, call, message",
    [
        ({}, {"return_state": True}, 'expected "CAUSAL"'),
        ({"padding": 3}, {"resets": np.zeros((3, 11), bool)}, 'expected "CAUSAL"'),
        ({"input_dilation": 2}, {}, "with an input_dilation"),
        ({"mask": MASK[0]}, {}, "mask has shape"),
        ({"padding": "WRAP"}, {}, "padding is 'WRAP'"),
        ({"conv_general_dilated": print}, {}, "replace our kernels"),
        ({"padding": "REFLECT"}, {"lengths": [1, 12, 3]}, "lengths holds 12"),
    ],
)
def test_refusals(options, call, message):
    with pytest.raises(ValueError, match=message):
        so.nnx.Conv1d(4, 6, 4, rngs=nnx.Rngs(0), **options)(X, **call)
