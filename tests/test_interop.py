"""Each converter against its framework's own output. Those outside the `test` extra are skipped
if they are missing."""

import dataclasses
import os
import pathlib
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


@pytest.fixture
def keras():
    os.environ["KERAS_BACKEND"] = "jax"
    return pytest.importorskip("keras")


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


def reparametrise(torch, kind, module, name):
    utils = torch.nn.utils
    if kind == "pruning":
        pytest.importorskip("torch.nn.utils.prune").random_unstructured(module, name, 0.4)
    else:
        norm = utils.weight_norm if kind.startswith("old") else utils.parametrizations.weight_norm
        norm(module, name, dim=None if kind.endswith("whole") else int(name == "weight_hh_l1"))


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize("kind", ["pruning", "old norm", "new norm", "new norm of the whole"])
def test_torch_weights_that_are_computed_from_others(torch, kind):
    module = torch.nn.LSTM(5, 6, 2, batch_first=True)
    names = [name for name, _ in module.named_parameters() if "l1" in name or "bias" in name]
    for name in names:
        reparametrise(torch, kind, module, name)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.uniform_(-0.6, 0.6)
    state = {f"lstm.{key}": value for key, value in module.state_dict().items()}
    expected = module(torch.tensor(X))[0].detach().numpy()
    for checkpoint in (state, {"state_dict": state}, {"epoch": 1, "model_state_dict": state}):
        assert_close(so.lstm(interop.from_torch(checkpoint), X)[0], expected, 1e-5)


def test_torch_pruned_biases_and_dropped_weights():
    one = np.ones(1, np.float32)
    state = {"weight_ih_l0": one[None], "weight_hh_l0": 0 * one[None]}
    state |= {f"bias_{side}_l0_{part}": one for side in ("ih", "hh") for part in ("orig", "mask")}

    def outputs(state, *prefix):
        params = interop.from_torch(state, *prefix, nonlinearity="relu")
        return so.rnn(params, np.ones((2, 1), np.float32))[0].ravel().tolist()

    assert outputs(state) == [3, 3]
    assert outputs(state | {"weight_hh_l0_raw": 2 * one[None]}) == [3, 9]
    wrapped = {f"rnns.0.module.{key}": value for key, value in state.items()}
    assert outputs(wrapped | {"rnns.0.weight_hh_l0_raw": 2 * one[None]}, "rnns.0") == [3, 9]


@pytest.mark.parametrize(
    "key",
    [
        "weight_hh_l0_orig",
        "weight_hh_l0_u",
        "weight_ih_l1_quantised",
        "parametrizations.weight_hh_l0.original",
        "peephole",
        "norm.weight",
    ],
)
def test_torch_keys_that_are_not_read_are_refused_by_name(key):
    state = interop.to_torch(weights("gru", 5, 6)) | {key: np.ones((18, 6))}
    with pytest.raises(ValueError, match=f"rnn.{key}"):
        interop.from_torch({f"rnn.{name}": value for name, value in state.items()})


def test_torch_keys_beside_a_module_without_a_path():
    state = interop.to_torch(weights("gru", 5, 6)) | {"norm.weight": np.ones(6), "epoch": 3}
    with pytest.warns(UserWarning, match=r"leaves out \['norm.weight'\]"):
        assert_equal(interop.from_torch(state), weights("gru", 5, 6))
    with pytest.raises(ValueError, match=r"norm\.weight"):
        interop.from_torch({key.removesuffix("_l0"): value for key, value in state.items()})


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


@pytest.mark.parametrize("mode, absent", [("single_input", "b_hh"), ("single_recurrent", "b_ih")])
def test_cudnn_with_a_single_bias(mode, absent):
    options, double = {"num_layers": 2, "bias_mode": mode}, weights("gru", 5, 6, num_layers=2)
    params = tuple(dataclasses.replace(layer, **{absent: None}) for layer in double)
    flat = interop.to_cudnn(params, bias_mode=mode)
    assert flat.size == interop.cudnn_param_count("gru", 5, 6, **options) == 18 * (11 + 12 + 2)
    assert_equal(interop.from_cudnn(flat, "gru", 5, 6, **options), params)
    with pytest.raises(ValueError, match=f"has a {absent}"):
        interop.to_cudnn(double, bias_mode=mode)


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
def test_keras(keras, name, options):
    cell, params, y = name.lower().removeprefix("simple"), (), X
    told = {
        "nonlinearity": options.get("activation"),
        "reset_after": True if "use_bias" in options else None,
    }
    for _ in range(2):
        layer = keras.layers.Bidirectional(
            getattr(keras.layers, name)(6, return_sequences=True, **options)
        )
        layer.build(y.shape)
        layer.set_weights(randomised(layer.get_weights()))
        y, params = (
            layer(y, mask=REAL[..., 0]),
            params + interop.from_keras(cell, layer.get_weights(), **told),
        )
    assert_close(run(params, X, lengths=LENGTHS)[0], y * REAL, 1e-5)
    assert_equal(interop.from_keras(cell, layer.get_weights(), **layer.get_config()), params[1:])
    half = layer.forward_layer
    assert_equal(
        interop.from_keras(cell, half.get_weights(), **half.get_config()),
        jax.tree.map(lambda w: w[:1], params[1:]),
    )
    with pytest.raises(ValueError, match=r"weights\[1\] has shape"):
        interop.from_keras(
            cell,
            [w[..., : None if i != 1 else -1] for i, w in enumerate(layer.get_weights())],
            **told,
        )


@pytest.mark.parametrize(
    "setting, both",
    [
        ({"go_backwards": True}, False),
        ({"activation": "relu"}, False),
        ({"activation": "relu"}, True),
        ({"recurrent_activation": "hard_sigmoid"}, False),
        ({"recurrent_activation": "hard_sigmoid"}, True),
    ],
)
def test_keras_settings_are_refused_by_name(keras, setting, both):
    layer = keras.layers.LSTM(6, **setting)
    layer = keras.layers.Bidirectional(layer) if both else layer
    layer.build(X.shape)
    with pytest.raises(ValueError, match=f"^{next(iter(setting))} is"):
        interop.from_keras("lstm", layer.get_weights(), **layer.get_config())


def test_keras_weights_and_configs_that_do_not_fit():
    arrays, both = [np.ones((5, 24)), np.ones((6, 24)), np.ones(24)], {"layer": {"config": {}}}
    for given, config, cause in [
        ([*arrays[:2], np.ones(48)], {}, "bias of a CuDNNLSTM"),
        (arrays, {"units": 5}, "units is 5"),
        (arrays, {"use_bias": False}, "use_bias is False"),
        (arrays, {"layer_norm": True}, "layer_norm is not known"),
        (arrays, both, "describes 2 directions"),
        (2 * arrays, both | {"merge_mode": "sum"}, "merge_mode is 'sum'"),
    ]:
        with pytest.raises((ValueError, TypeError), match=cause):
            interop.from_keras("lstm", given, **config)


def linen_parameters(cell):
    return randomised(linen.RNN(cell).init(jax.random.key(0), X))


def test_a_linen_cells_fields():
    cell = linen.SimpleCell(6, activation_fn=linen.relu)
    params = interop.from_flax(linen_parameters(cell), **vars(cell))
    assert_close(so.rnn(params, X)[0], linen.RNN(cell).apply(linen_parameters(cell), X), 1e-5)
    for kind, field in [
        (linen.SimpleCell, {"residual": True}),
        (linen.LSTMCell, {"gate_fn": linen.hard_sigmoid}),
        (linen.GRUCell, {"activation_fn": linen.relu}),
        (linen.GRUCell, {"carry_init": linen.initializers.ones}),
    ]:
        cell = kind(6, **field)
        with pytest.raises(ValueError, match=f"^{next(iter(field))} is"):
            interop.from_flax(linen_parameters(cell), **vars(cell))
    with_norm = linen_parameters(cell)["params"]["cell"] | {"LayerNorm_0": {"scale": np.ones(6)}}
    with pytest.raises(ValueError, match="has 'LayerNorm_0'"):
        interop.from_flax(with_norm)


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
    reverse = options.get("direction") == b"reverse"
    if reverse:
        with pytest.raises(ValueError, match=r"direction is 'reverse'.*reverse=True"):
            interop.from_onnx(cell, w, r, b, p, **options)
        del options["direction"]
    params = interop.from_onnx(cell, w, r, b, p, **options)
    state = jax.tree.map(lambda s: s.swapaxes(0, int(batch_first)), h if c is None else (h, c))
    y, final = run(
        params,
        x,
        state,
        lengths=lengths,
        time_major=not batch_first,
        reverse=reverse,
    )
    y = y.reshape(*y.shape[:2], len(w), -1).swapaxes(2, 1 + batch_first)
    return [y, *(s.swapaxes(0, int(batch_first)) for s in jax.tree.leaves(final))]


@pytest.mark.parametrize(
    "op, options",
    [
        ("LSTM", {}),
        ("LSTM", {"input_forget": 1, "activations": ["Sigmoid", "Tanh", "Tanh"] * 2}),
        ("RNN", {}),
        ("GRU", {}),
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


@pytest.mark.parametrize(
    "cell, attributes",
    [
        ("lstm", {"clip": 3.0}),
        ("lstm", {"activations": [b"HardSigmoid", b"Tanh", b"Tanh"]}),
        ("lstm", {"direction": "bidirectional"}),
        ("lstm", {"direction": "reverse"}),
        ("lstm", {"hidden_size": 7}),
        ("lstm", {"layer_norm": 1}),
        ("gru", {"activations": ["Sigmoid", "Relu"]}),
        ("gru", {"input_forget": 1}),
        ("rnn", {"activations": ["Relu", "Tanh"]}),
        ("rnn", {"nonlinearity": "tanh", "activations": ["Relu"]}),
    ],
)
def test_onnx_attributes_are_refused_by_name(cell, attributes):
    width = 6 * {"lstm": 4, "gru": 3, "rnn": 1}[cell]
    arrays = np.ones((1, width, 5)), np.ones((1, width, 6))
    with pytest.raises((ValueError, TypeError), match=f"^{next(iter(attributes))} is"):
        interop.from_onnx(cell, *arrays, **{"hidden_size": 6} | attributes)


def test_an_onnx_gru_must_say_where_it_resets():
    with pytest.raises(ValueError, match="linear_before_reset is None"):
        interop.from_onnx("gru", np.ones((1, 18, 5)), np.ones((1, 18, 6)))


def test_no_framework_is_imported_until_it_is_used():
    frameworks = {"torch", "flax", "keras", "onnx", "optax"}
    code = f"import sys, jax_seqops; assert not {frameworks} & set(sys.modules)"
    code += "; jax_seqops.nnx.LSTM, jax_seqops.linen.LSTM"
    assert subprocess.run([sys.executable, "-P", "-c", code]).returncode == 0


@pytest.mark.gpu
@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize(
    "mode, absent",
    [("double", {}), ("single_input", {"b_hh": None}), ("single_recurrent", {"b_ih": None})],
)
def test_cudnn_packs_its_weights_as_we_do(torch, monkeypatch, cell, mode, absent):
    if not torch.cuda.is_available():
        pytest.skip("needs a PyTorch with CUDA")
    monkeypatch.syspath_prepend(pathlib.Path(__file__).parents[1])
    from benchmarks import cudnn

    options = {"num_layers": 2, "bidirectional": True}
    params = tuple(dataclasses.replace(w, **absent) for w in weights(cell, 5, 6, **options))
    stack = cudnn.Stack("standard", "float32", cell, 2, 7, 3, 5, 6, 2, bias_mode=mode)
    flat = stack.pack(jax.device_put(params))
    assert_equal(interop.from_cudnn(flat, cell, 5, 6, bias_mode=mode, **options), params)
    y = stack.function()(torch.tensor(X, device="cuda").transpose(0, 1), flat)
    assert_close(run(params, X)[0], y.transpose(0, 1).cpu().numpy(), 2e-3)
