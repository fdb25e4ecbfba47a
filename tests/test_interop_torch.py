"""PyTorch's state dicts, against PyTorch's own output. Skipped in part if it is missing."""

import jax
import numpy as np
import pytest
from interop_cases import LENGTHS, X
from rnn_cases import random_state, run, weights
from support import assert_close, assert_equal

import jax_seqops as so
from jax_seqops import interop

pytestmark = pytest.mark.usefixtures("other_frameworks_settings")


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
