import flax
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as orbax
import pytest
from flax import linen, nnx
from rnn_cases import run, weights
from support import assert_close, assert_equal, normal

import jax_seqops as so
import jax_seqops.linen
import jax_seqops.nnx

X, KEY = normal(0, 3, 7, 4), jax.random.key(0)
MODULES = {"lstm": "LSTM", "gru": "GRU", "relu": "RNN"}


@pytest.fixture(autouse=True)
def flax_promotion():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.mark.parametrize("cell", MODULES)
def test_converted_weights_give_the_functions_results(cell):
    params, lengths = weights(cell, 4, 8, num_layers=2, bidirectional=True), [7, 3, 0]
    expected = run(params, X, lengths=lengths)
    module = getattr(so.nnx, MODULES[cell]).from_params(params)
    assert_equal(
        jax.jit(lambda x: module(x, lengths=lengths))(X),
        jax.jit(lambda x: run(params, x, lengths=lengths))(X),
    )
    assert_equal(module.params, params)
    module = getattr(so.linen, MODULES[cell])(8, 2, True, nonlinearity=params[0].nonlinearity)
    variables = so.linen.to_variables(params)
    assert_equal(module.apply(variables, X, lengths=lengths), expected)
    assert jax.tree.map(np.shape, jax.eval_shape(module.init, KEY, X)) == jax.tree.map(
        np.shape, variables
    )


def test_weights_do_not_load_under_other_equations():
    with pytest.raises(ValueError, match="cell is 'gru'"):
        so.nnx.LSTM.from_params(weights("gru", 4, 8))
    with pytest.raises(ValueError, match="layer_0 has shapes"):
        so.linen.LSTM(6).apply(so.linen.to_variables(weights("gru", 4, 8)), X)
    with pytest.raises(flax.errors.ScopeParamNotFoundError):
        so.linen.RNN(8).apply(so.linen.to_variables(weights("relu", 4, 8)), X)


def test_initialisers():
    assert abs(so.nnx.GRU(4, 64, rngs=nnx.Rngs(0)).params[0].w_hh).max() == pytest.approx(
        1 / 8, rel=0.01
    )
    options = {
        "recurrent_kernel_init": nnx.initializers.orthogonal(),
        "bias_init": nnx.initializers.ones,
    }
    (layer,) = so.nnx.LSTM(4, 8, bidirectional=True, rngs=nnx.Rngs(0), **options).params
    forget = jax.device_get(layer.gate("f"))
    np.testing.assert_allclose(forget.w_hh[1].T @ forget.w_hh[1], np.eye(8), atol=1e-3)
    assert (forget.b_ih + forget.b_hh == 1).all() and not np.array_equal(*forget.w_hh)


@pytest.mark.parametrize(
    "dtype, x_dtype, expected",
    [(None, jnp.bfloat16, jnp.float32), (jnp.bfloat16, jnp.float32, jnp.bfloat16)],
)
def test_mixed_precision(dtype, x_dtype, expected):
    model = nnx.Sequential(
        so.nnx.Conv1d(4, 8, 3, dtype=dtype, rngs=nnx.Rngs(0)),
        so.nnx.GRU(8, 8, dtype=dtype, rngs=nnx.Rngs(0)),
    )
    x = X.astype(x_dtype)
    assert nnx.eval_shape(lambda m: m(x), model)[0].dtype == expected
    gradients = nnx.jit(nnx.grad(lambda m: m(x)[0].sum()))(model)
    assert {g.dtype for g in jax.tree.leaves(gradients)} == {np.dtype(np.float32)}
    for module in (so.linen.Conv1d(8, 3, dtype=dtype), so.linen.GRU(8, dtype=dtype)):
        y, variables = jax.eval_shape(module.init_with_output, KEY, x)
        assert (
            jax.tree.leaves(y)[0].dtype == expected
            and jax.tree.leaves(variables)[0].dtype == jnp.float32
        )


@pytest.mark.parametrize(
    "make",
    [
        lambda rngs: so.nnx.Dropout(0.5, rngs=rngs),
        lambda rngs: so.nnx.GRU(4, 8, num_layers=2, dropout_rate=0.5, rngs=rngs),
    ],
)
def test_train_and_eval(make):
    module = make(nnx.Rngs(0))
    call = nnx.jit(
        lambda module, **options: jax.tree.leaves(module(X, **options))[0],
        static_argnames="deterministic",
    )
    plain = call(module, deterministic=True)
    assert not np.array_equal(call(module), call(module))
    assert_equal(call(module, rngs=nnx.Rngs(3)), call(module, rngs=nnx.Rngs(3)))
    assert_equal(call(nnx.view(module, deterministic=True)), plain)
    module.eval()
    assert_equal(call(module), plain)
    module.train()
    assert not np.array_equal(call(module), plain)


def test_dropout_without_keys_says_so():
    with pytest.raises(ValueError, match="rngs is None"):
        so.nnx.Dropout(0.5)(X)


@pytest.mark.parametrize("module", [so.linen.Dropout(0.5), so.linen.GRU(8, 2, dropout_rate=0.5)])
def test_linen_dropout(module):
    variables = module.init(KEY, X, deterministic=True)

    def call(seed, deterministic=False):
        rngs = {} if deterministic else {"dropout": jax.random.key(seed)}
        return jax.tree.leaves(module.apply(variables, X, deterministic=deterministic, rngs=rngs))[
            0
        ]

    assert_equal(call(0), call(0))
    assert not np.array_equal(call(0), call(1)) and not np.array_equal(call(0), call(0, True))


def test_partitioned_initialisers():
    mesh = jax.make_mesh((1,), ("model",), axis_types=(jax.sharding.AxisType.Auto,))
    plain = {"kernel_init": nnx.initializers.normal(), "bias_init": nnx.initializers.ones}
    names = {"kernel_init": (None, "model"), "bias_init": ("model",)}

    def boxed(library):
        return {n: library.with_partitioning(init, names[n]) for n, init in plain.items()}

    with jax.set_mesh(mesh):
        ours, expected = (so.nnx.LSTM(4, 8, rngs=nnx.Rngs(0), **o) for o in (boxed(nnx), plain))
        assert_equal(ours(X), expected(X))
    assert ours.layers[0].w_ih.sharding.spec == jax.P(None, None, "model")
    assert ours.layers[0].b_hh.sharding.spec == jax.P(None, "model")

    module = so.linen.LSTM(8, forget_bias=2, **boxed(linen))
    y, variables = module.init_with_output(KEY, X)
    specs = linen.get_partition_spec(variables)["params"]["layer_0"]
    assert (specs["w_ih"], specs["b_hh"]) == (jax.P(None, None, "model"), jax.P(None, "model"))
    assert_equal(module.apply(variables, X), y)
    assert_equal(linen.unbox(variables), so.linen.LSTM(8, forget_bias=2, **plain).init(KEY, X))


def test_the_forget_bias():
    layers = (
        so.init_rnn(KEY, "lstm", 4, 8, forget_bias=1.5)[0],
        so.nnx.LSTM(
            4, 8, forget_bias=1.5, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0)
        ).params[0],
    )
    for layer in layers:
        forget, other = layer.gate("f"), layer.gate("i")
        assert (forget.b_ih + forget.b_hh == 1.5).all() and (other.b_ih <= 1).all()
    with pytest.raises(ValueError, match="except for an LSTM with biases"):
        so.nnx.GRU(4, 8, forget_bias=1, rngs=nnx.Rngs(0))


def test_the_first_carry_is_what_none_stands_for():
    options = {"num_layers": 2, "bidirectional": True, "proj_size": 3}
    module, twin = so.nnx.LSTM(4, 8, rngs=nnx.Rngs(0), **options), so.linen.LSTM(8, **options)
    state = module.initialize_carry((3, 4))
    assert_equal(module(X, state), module(X))
    assert_equal(twin.initialize_carry(KEY, (3, 4)), state)
    assert so.linen.GRU(8).initialize_carry(KEY, (4,)).shape == (1, 8)
    with pytest.raises(ValueError, match="that of one step"):
        module.initialize_carry(X.shape)


def test_setting_an_option_takes_effect_or_raises():
    model = nnx.Sequential(
        so.nnx.Conv1d(4, 4, 3, rngs=nnx.Rngs(0)), so.nnx.GRU(4, 8, rngs=nnx.Rngs(0))
    )
    (conv, gru), call = model.layers, nnx.jit(lambda module: module(X))
    before = call(gru)
    gru.reverse, conv.strides = True, 2
    assert gru.reverse and not np.array_equal(call(gru)[0], before[0])
    assert_close(call(gru), so.gru(gru.params, X, reverse=True), 1e-6)
    assert call(conv).shape == (3, 4, 4)
    model.set_attributes(implementation="nonsense")
    for module in (conv, gru):
        with pytest.raises(ValueError, match="implementation is 'nonsense'"):
            module(X)
    for module, name in ((gru, "num_layers"), (gru, "reset_after"), (conv, "kernel_size")):
        with pytest.raises(AttributeError, match=f"{name} went into the weights"):
            setattr(module, name, 2)
    with pytest.raises(ValueError, match="cell_clip is 1"):
        gru.cell_clip = 1


def test_an_ensemble_under_vmap():
    def make(key):
        return so.nnx.LSTM(4, 8, precision="highest", rngs=nnx.Rngs(key))

    keys = jax.random.split(KEY, 3)
    y = nnx.vmap(lambda member: member(X)[0])(nnx.vmap(make)(keys))
    assert_close(y, np.stack([make(key)(X)[0] for key in keys]), 1e-5)


def recogniser(seed):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(
        so.nnx.Conv1d(4, 8, 3, rngs=rngs),
        so.nnx.LSTM(8, 8, num_layers=2, proj_size=3, dropout_rate=0.5, rngs=rngs),
    )


def test_orbax_restores_weights_and_the_dropout_stream(tmp_path):
    saved, restored = recogniser(0), recogniser(1)
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", nnx.state(saved))
        checkpointer.wait_until_finished()
        nnx.update(restored, checkpointer.restore(tmp_path / "model", nnx.state(restored)))
    assert_equal(restored(X), saved(X))


def test_the_stored_names_never_change():
    def names(tree):
        return {
            jax.tree_util.keystr(path, simple=True, separator="/")
            for path, _ in jax.tree.leaves_with_path(tree)
        }

    fields = ("w_ih", "w_hh", "b_ih", "b_hh", "w_proj")
    conv, lstm = (nnx.to_pure_dict(nnx.state(layer)) for layer in recogniser(0).layers)
    assert names(conv) == {"kernel", "bias"}
    assert names(lstm) == {"rngs/key", "rngs/count"} | {
        f"layers/{i}/{f}" for i in (0, 1) for f in fields
    }
    assert names(so.linen.LSTM(8, proj_size=3).init(KEY, X)) == {
        f"params/layer_0/{f}" for f in fields
    }
    assert names(weights("lstm", 4, 8, proj_size=3)) == {f"0/{f}" for f in fields}
