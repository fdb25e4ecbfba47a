"""CTC and convolution against optax and PyTorch."""

import functools

import jax
import numpy as np
import optax
import pytest
from support import assert_close, normal, random_cotangents, with_gradients

import jax_seqops as so


def optax_problem():
    rng = np.random.default_rng(0)
    label_paddings = np.float32(np.arange(5) >= np.array([5, 0, 3, 2])[:, None])
    return (
        normal(0, 4, 30, 7),
        np.float32(rng.random((4, 30)) < 0.3),
        rng.integers(0, 6, (4, 5)),
        label_paddings,
    )


@pytest.mark.parametrize("traced", [False, True])
def test_compat_ctc_agrees_with_optax(traced):
    logits, *rest = optax_problem()

    def step(loss, logits, *rest):
        return loss(logits, *rest, blank_id=6), jax.grad(
            lambda x: loss(x, *rest, blank_id=6).sum()
        )(logits)

    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.default_matmul_precision("highest"),
    ):
        expected = jax.jit(step, static_argnums=0)(optax.ctc_loss, logits, *rest)
    logits = np.where(rest[0][..., None] == 1, np.float32(np.nan), logits)
    ours = jax.jit(step, static_argnums=0) if traced else step
    assert_close(ours(so.compat.ctc_loss, logits, *rest), expected, 1e-4)


def test_compat_ctc_takes_float_labels_as_optax_does(other_frameworks_settings):
    logits, frames, labels, paddings = optax_problem()
    labels = np.where(paddings == 1, 0.5, labels).astype(np.float32)
    loss = functools.partial(
        so.compat.ctc_loss, logits, frames, label_paddings=paddings, blank_id=6
    )
    expected = optax.ctc_loss(logits, frames, labels, paddings, blank_id=6)
    for function in (loss, jax.jit(loss)):
        assert_close(function(labels), expected, 1e-4)
    labels[0, 0] = 1.5
    assert np.isnan(jax.jit(loss)(labels)).tolist() == [True, False, False, False]
    with pytest.raises(ValueError, match="labels"):
        loss(labels)


def test_compat_ctc_skips_holes_in_labels_and_prices_misfits():
    logits, frames = normal(0, 2, 4, 5), np.zeros((2, 4))

    def loss(x):
        return so.compat.ctc_loss(
            x, frames, [[1, 0, 2], [3, 3, 3]], [[0, 1, 0], [0, 0, 0]], log_epsilon=-50.0
        )

    assert_close(loss(logits), np.float32([so.ctc_loss(logits[0], [1, 2]), 50]), 1e-6)
    assert not jax.grad(lambda x: loss(x).sum())(logits)[1].any()


def in_torch(torch, function, args, cotangent):
    tensors = tuple(torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in args)
    y = function(*tensors)
    gradients = torch.autograd.grad(y, tensors, torch.tensor(cotangent, dtype=torch.float64))
    return y.detach().numpy(), tuple(g.numpy() for g in gradients)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_ctc_agrees_with_torch(primitives, reduction):
    torch = pytest.importorskip("torch")
    labels, frames, counts = (
        np.random.default_rng(0).integers(1, 9, (4, 12)),
        [60, 41, 5, 30],
        [12, 0, 9, 7],
    )
    args, options = (normal(0, 60, 4, 9),), {"reduction": reduction, "zero_infinity": True}

    def ours(x):
        return so.ctc_loss(
            x, labels, frames, counts, time_major=True, implementation=primitives, **options
        )

    def theirs(x):
        return torch.nn.functional.ctc_loss(
            x.log_softmax(2), torch.tensor(labels), frames, counts, **options
        )

    cotangent = random_cotangents(ours, args)
    assert_close(
        with_gradients(ours, args, cotangent), in_torch(torch, theirs, args, cotangent), 3e-5
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["conv1d", "conv_transpose1d"])
def test_convolution_agrees_with_torch(primitives, name, seed):
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(seed)
    options = {key: int(rng.integers(1, 4)) for key in ("stride", "padding", "dilation", "groups")}
    inputs, outputs = (options["groups"] * int(rng.choice([1, 3, 8])) for _ in range(2))
    c_out, c_in = (outputs, inputs) if name == "conv1d" else (inputs, outputs)
    if name != "conv1d":
        options["output_padding"] = options["stride"] - 1
    args = (
        normal(0, 3, inputs, 41),
        normal(1, c_out, c_in // options["groups"], 1 + seed),
        normal(2, outputs),
    )

    def ours(*args):
        return getattr(so, name)(
            *args, channels_first=True, precision="highest", implementation=primitives, **options
        )

    cotangent = random_cotangents(ours, args)
    expected = in_torch(
        torch, lambda *a: getattr(torch.nn.functional, name)(*a, **options), args, cotangent
    )
    assert_close(with_gradients(ours, args, cotangent), expected, 3e-5)
