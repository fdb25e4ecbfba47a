"""Each converter against its framework's own output. Those outside the `test` extra are skipped
if they are missing."""

import dataclasses
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.experimental import rnn as jax_rnn
from rnn_cases import random_state, run, weights
from support import assert_close, assert_equal, normal

import jax_seqops as so
from jax_seqops import interop

X, LENGTHS = normal(0, 3, 7, 5), np.array([7, 2, 4], np.int32)
REAL = (np.arange(7) < LENGTHS[:, None])[..., None]


@pytest.fixture(autouse=True)
def other_frameworks_settings():
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.default_matmul_precision("highest"),
    ):
        yield


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def randomised(tree):
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten([normal(i, *w.shape, scale=0.4) for i, w in enumerate(leaves)])


@pytest.mark.parametrize(
    "name, options",
    [
        ("LSTM", {}),
        ("LSTM", {"proj_size": 3}),
        ("GRU", {}),
        ("GRU", {"bias": False}),
        ("RNN", {"nonlinearity": "relu"}),
    ],
)
def test_torch(torch, name, options):
    module = getattr(torch.nn, name)(5, 6, 2, bidirectional=True, batch_first=True, **options)
    params = interop.from_torch(
        dict(module.named_parameters()), nonlinearity=options.get("nonlinearity")
    )
    state, packing = random_state(params, 3), torch.nn.utils.rnn
    y, final = module(
        packing.pack_padded_sequence(torch.tensor(X), LENGTHS, True, False),
        jax.tree.map(torch.tensor, state),
    )
    expected = jax.tree.map(
        lambda t: t.detach().numpy(), (packing.pad_packed_sequence(y, True)[0], final)
    )
    assert_close(run(params, X, state, lengths=LENGTHS), expected, 1e-5)
    assert_equal(interop.to_torch(params), {k: v.numpy() for k, v in module.state_dict().items()})


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_torch_checkpoints_as_people_have_them(torch, dtype):
    parts = {
        "encoder": torch.nn.GRU(5, 6),
        "decoder": torch.nn.LSTMCell(5, 6),
        "head": torch.nn.Linear(6, 2),
    }
    model = torch.nn.ModuleDict(parts).to(getattr(torch, dtype))
    checkpoint = {f"module.{k}": v for k, v in model.state_dict().items()} | {"epoch": 3}
    for prefix in ("encoder", "encoder.", "module.encoder."):
        (layer,) = interop.from_torch(checkpoint, prefix)
        assert layer.cell == "gru" and layer.w_hh.dtype == dtype
    expected = model.decoder.float()(torch.tensor(X[:, 0]))[0].detach().numpy()
    assert_close(
        so.lstm(interop.from_torch(checkpoint, "decoder"), X[:, :1])[0][:, 0], expected, 1e-5
    )
    with pytest.raises(ValueError, match=r"prefix is ''.*module\.decoder.*module\.encoder"):
        interop.from_torch(checkpoint)


def test_torch_errors_name_the_weight():
    good = interop.to_torch(weights("lstm", 5, 6, num_layers=2, bidirectional=True))
    for name in good:
        with pytest.raises(ValueError, match=f"no '{name}'"):
            interop.from_torch({k: v for k, v in good.items() if k != name})
        with pytest.raises(ValueError, match=f"{name} has shape"):
            interop.from_torch(good | {name: good[name][1:]})
    with pytest.raises(ValueError, match="nonlinearity is None"):
        interop.from_torch(interop.to_torch(weights("rnn", 5, 6)))


@pytest.mark.parametrize("export", [interop.to_torch, interop.to_cudnn])
def test_what_the_target_cannot_hold_is_refused(export):
    with pytest.raises(ValueError, match="reset_after=False"):
        export(weights("gru", 5, 6, reset_after=False))
    with pytest.raises(ValueError, match="peepholes"):
        export([dataclasses.replace(weights("lstm", 5, 6)[0], peephole=np.ones((1, 3, 6)))])


@pytest.mark.parametrize(
    "cell, options",
    [("lstm", {"proj_size": 3}), ("gru", {"skip_input": True}), ("rnn", {"use_bias": False})],
)
def test_cudnn_round_trip(cell, options):
    options = options | {"num_layers": 3, "bidirectional": True, "nonlinearity": "tanh"}
    params = weights(cell, 6, 6, **options)
    flat = interop.to_cudnn(params)
    assert flat.shape == (interop.cudnn_param_count(cell, 6, 6, **options),)
    assert_equal(interop.from_cudnn(flat, cell, 6, 6, **options), params)
    with pytest.raises(ValueError, match="flat has shape"):
        interop.from_cudnn(flat[1:], cell, 6, 6, **options)


@pytest.mark.parametrize("layers, both", [(1, False), (3, True)])
def test_compat_lstm_is_jax_experimentals(layers, both):
    sizes, key = (5, 6, layers), jax.random.key(0)
    flat = so.compat.init_lstm_weight(key, *sizes, both)
    assert_equal(flat, jax_rnn.init_lstm_weight(key, *sizes, both))
    h, c = normal(1, 2, layers * (1 + both), 3, 6)

    def theirs(flat):
        unpacked = jax_rnn.unpack_lstm_weights(flat, *sizes, both)
        return jax_rnn.lstm_ref(X, h, c, *unpacked, LENGTHS, *sizes, 0.0, both)

    def ours(flat):
        return so.compat.lstm(X, h, c, flat, LENGTHS, *sizes, 0.0, both)

    def with_gradient(function):
        return jax.jit(
            lambda w: (function(w), jax.grad(lambda w: sum(map(jnp.sum, function(w))))(w))
        )(flat)

    assert_close(with_gradient(ours), with_gradient(theirs), 3e-5)
    with pytest.raises(ValueError, match=r"dropout is 0\.1"):
        so.compat.lstm(X, h, c, flat, LENGTHS, *sizes, 0.1, both)


@pytest.mark.parametrize(
    "name, options",
    [
        ("LSTM", {}),
        ("GRU", {}),
        ("GRU", {"reset_after": False}),
        ("GRU", {"use_bias": False, "reset_after": True}),
        ("SimpleRNN", {"activation": "relu"}),
    ],
)
@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
def test_keras(name, options):
    os.environ["KERAS_BACKEND"] = "jax"
    layers = pytest.importorskip("keras").layers
    cell, params, y = name.lower().removeprefix("simple"), (), X
    told = {
        "nonlinearity": options.get("activation"),
        "reset_after": True if "use_bias" in options else None,
    }
    for _ in range(2):
        layer = layers.Bidirectional(getattr(layers, name)(6, return_sequences=True, **options))
        layer.build(y.shape)
        layer.set_weights(randomised(layer.get_weights()))
        y, params = (
            layer(y, mask=REAL[..., 0]),
            params + interop.from_keras(cell, layer.get_weights(), **told),
        )
    assert_close(run(params, X, lengths=LENGTHS)[0], y * REAL, 1e-5)
    with pytest.raises(ValueError, match=r"weights\[1\] has shape"):
        interop.from_keras(
            cell,
            [w[..., : None if i != 1 else -1] for i, w in enumerate(layer.get_weights())],
            **told,
        )


@pytest.mark.parametrize("name", ["LSTMCell", "OptimizedLSTMCell", "GRUCell", "SimpleCell"])
def test_flax(name):
    cells = [
        getattr(nnx, name)(5, 6, rngs=nnx.Rngs(seed), bias_init=nnx.initializers.normal(1))
        for seed in (0, 1)
    ]
    theirs = nnx.Bidirectional(*map(nnx.RNN, cells))
    assert_close(
        run(interop.from_flax(*cells), X, lengths=LENGTHS)[0],
        theirs(X, seq_lengths=LENGTHS) * REAL,
        1e-5,
    )

    theirs = linen.Bidirectional(*(linen.RNN(getattr(linen, name)(6)) for _ in range(2)))
    variables = randomised(theirs.init(jax.random.key(0), X))
    params = interop.from_flax(
        *(variables["params"][f"{way}_rnn"] for way in ("forward", "backward")), nonlinearity="tanh"
    )
    assert_close(
        run(params, X, lengths=LENGTHS)[0],
        theirs.apply(variables, X, seq_lengths=LENGTHS) * REAL,
        1e-5,
    )


def test_flax_cells_with_other_functions():
    rngs = nnx.Rngs(0)
    assert (
        interop.from_flax(nnx.SimpleCell(5, 6, activation_fn=nnx.relu, rngs=rngs))[0].nonlinearity
        == "relu"
    )
    for cell in (
        nnx.GRUCell(5, 6, activation_fn=nnx.relu, rngs=rngs),
        nnx.LSTMCell(5, 6, gate_fn=nnx.hard_sigmoid, rngs=rngs),
        nnx.SimpleCell(6, 6, residual=True, rngs=rngs),
    ):
        with pytest.raises(ValueError, match="_fn"):
            interop.from_flax(cell)


def run_onnx_node(node, inputs):
    """The outputs `Y`, `Y_h` and for an LSTM `Y_c`, from our layers."""
    from onnx.helper import get_attribute_value

    options = {a.name: get_attribute_value(a) for a in node.attribute}
    x, w, r, b, lengths, h, c, p = (inputs.get(name) for name in [*node.input, *[""] * 8][:8])
    cell, batch_first = node.op_type.lower(), options.get("layout", 0) == 1
    told = {"gru": {"linear_before_reset": options.get("linear_before_reset", 0)}, "lstm": {}}
    told["rnn"] = {"nonlinearity": options.get("activations", [b"Tanh"])[0].decode().lower()}
    params = interop.from_onnx(cell, w, r, b, p, **told[cell])
    state = jax.tree.map(lambda s: s.swapaxes(0, int(batch_first)), h if c is None else (h, c))
    y, final = run(
        params,
        x,
        state,
        lengths=lengths,
        time_major=not batch_first,
        reverse=options.get("direction") == b"reverse",
    )
    y = y.reshape(*y.shape[:2], len(w), -1).swapaxes(2, 1 + batch_first)
    return [y, *(s.swapaxes(0, int(batch_first)) for s in jax.tree.leaves(final))]


@pytest.mark.parametrize(
    "op, options",
    [
        ("LSTM", {}),
        ("GRU", {"linear_before_reset": 0}),
        ("GRU", {"linear_before_reset": 1}),
        ("RNN", {"activations": ["Relu"] * 2}),
    ],
)
def test_onnxruntime(op, options):
    helper, runtime = pytest.importorskip("onnx.helper"), pytest.importorskip("onnxruntime")
    width = 6 * {"LSTM": 4, "GRU": 3, "RNN": 1}[op]
    shapes = {
        "X": (7, 3, 5),
        "W": (2, width, 5),
        "R": (2, width, 6),
        "B": (2, 2 * width),
        "lengths": (),
        "h": (2, 3, 6),
    }
    shapes |= {"c": (2, 3, 6), "P": (2, 18)} if op == "LSTM" else {}
    inputs = {
        name: normal(i, *shape, scale=0.4) for i, (name, shape) in enumerate(shapes.items())
    } | {"lengths": LENGTHS}
    outputs = ["Y", "Y_h", "Y_c"][: 2 + (op == "LSTM")]
    node = helper.make_node(
        op, list(inputs), outputs, hidden_size=6, direction="bidirectional", **options
    )
    given = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape)
        for n, v in inputs.items()
    ]
    graph = helper.make_graph(
        [node], op, given, [helper.make_tensor_value_info(n, 1, None) for n in outputs]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    assert_close(
        run_onnx_node(node, inputs),
        runtime.InferenceSession(model.SerializeToString()).run(None, inputs),
        1e-5,
    )


def test_onnxs_own_node_cases():
    cases = pytest.importorskip("onnx.backend.test.case.node")
    for module in ("lstm", "gru", "rnn"):
        pytest.importorskip(f"{cases.__name__}.{module}")
    recurrent = [
        c for c in cases._NodeTestCases if c.model.graph.node[0].op_type in ("LSTM", "GRU", "RNN")
    ]
    assert len(recurrent) >= 12
    for case in recurrent:
        graph, ((inputs, expected),) = case.model.graph, case.data_sets
        found = run_onnx_node(
            graph.node[0], dict(zip([i.name for i in graph.input], inputs, strict=True))
        )
        assert_close(
            [y for y, name in zip(found, graph.node[0].output, strict=False) if name],
            list(expected),
            1e-5,
        )


def test_an_onnx_gru_must_say_where_it_resets():
    with pytest.raises(ValueError, match="linear_before_reset is None"):
        interop.from_onnx("gru", np.ones((1, 18, 5)), np.ones((1, 18, 6)))


def test_no_framework_is_imported_until_it_is_used():
    frameworks = {"torch", "flax", "keras", "onnx", "optax"}
    code = f"import sys, jax_seqops; assert not {frameworks} & set(sys.modules)"
    code += "; jax_seqops.nnx.LSTM, jax_seqops.linen.LSTM"
    assert subprocess.run([sys.executable, "-P", "-c", code]).returncode == 0
