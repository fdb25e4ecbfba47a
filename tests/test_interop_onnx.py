"""ONNX's nodes, against its runtime and its own cases. Skipped in part if they are missing."""

import jax
import numpy as np
import pytest
from interop_cases import LENGTHS
from rnn_cases import run
from support import assert_close, normal

from jax_seqops import interop

pytestmark = pytest.mark.usefixtures("other_frameworks_settings")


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
