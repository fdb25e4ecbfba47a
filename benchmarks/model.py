"""A whole training step of a spoken-digit recogniser: on our ops, Flax's layers, and cuDNN."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_seqops as so
from benchmarks import cudnn
from benchmarks.contenders import (
    OURS,
    Contender,
    Data,
    Jitted,
    Label,
    Ready,
    captured,
    normal,
    to_torch,
    torch,
)
from benchmarks.recurrent import flax_cell

_BATCH, _FRAMES, _FEATURES, _HIDDEN, _CLASSES, _LABELS = 32, 320, 40, 256, 17, 30
_TAPS, _STRIDES, _DROPOUT, _LEARNING_RATE = 5, (2, 1), 0.2, 1e-3

_rng = np.random.default_rng(0)
_frames = np.array([_FRAMES, *_rng.integers(_FRAMES // 4, _FRAMES + 1, _BATCH)[1:]])
_lengths, _counts = (_frames + 1) // 2, _frames * _LABELS // _FRAMES
_labels = _rng.integers(1, _CLASSES, (_BATCH, _LABELS))


def _is_real(lengths: np.ndarray, size: int) -> np.ndarray:
    return np.float32(np.arange(size) < lengths[:, None])


def _ours(x: jax.Array, weights: Any, rate: float, key: jax.Array, **how: Any) -> jax.Array:
    for conv, stride, given in zip(weights["convs"], _STRIDES, (_frames, _lengths), strict=True):
        x = so.conv1d(x, *conv, stride=stride, padding=2, activation="gelu", lengths=given, **how)
    between, after = jax.random.split(key)
    x, _ = so.lstm(weights["lstm"], x, lengths=_lengths, dropout_rate=rate, key=between, **how)
    logits = so.dropout(x, rate, after, **how) @ weights["head"][0] + weights["head"][1]
    return so.ctc_loss(logits, _labels, _lengths, _counts, **how).mean()


def _for_flax(weights: Any) -> Any:
    ways = "forward_rnn", "backward_rnn"
    layers = [
        {w: {"cell": flax_cell(layer, d)} for d, w in enumerate(ways)} for layer in weights["lstm"]
    ]
    return weights | {"lstm": layers}


def _flax(x: jax.Array, weights: Any, rate: float, key: jax.Array, unroll: int) -> jax.Array:
    import optax
    from flax import linen

    for conv, stride, given in zip(weights["convs"], _STRIDES, (_frames, _lengths), strict=True):
        x *= _is_real(given, x.shape[1])[..., None]
        x = lax.conv_general_dilated(
            x, conv[0], [stride], [(2, 2)], None, None, ("NWC", "WIO", "NWC")
        )
        x = jax.nn.gelu(x + conv[1], approximate=False)
    for layer, own_key in zip(weights["lstm"], jax.random.split(key), strict=True):
        ways = (linen.RNN(linen.OptimizedLSTMCell(_HIDDEN), unroll=unroll) for _ in range(2))
        x = linen.Bidirectional(*ways).apply(
            {"params": layer}, x, seq_lengths=jnp.asarray(_lengths)
        )
        x = linen.Dropout(rate, deterministic=False).apply({}, x, rng=own_key)
    logits = x @ weights["head"][0] + weights["head"][1]
    paddings = 1 - _is_real(_lengths, x.shape[1]), 1 - _is_real(_counts, _LABELS)
    return optax.ctc_loss(logits, paddings[0], _labels, paddings[1]).mean()


@dataclasses.dataclass
class _TrainingStep(Jitted):
    """`function(x, convert(weights), rate, key)` gives the loss. A step includes Adam's update.

    Each library draws other masks, so the result that is checked is that without dropout.
    """

    function: Any
    convert: Callable[[Any], Any] = lambda weights: weights

    def _arguments(self, data: Data) -> tuple[Any, ...]:
        import optax

        def start(weights: Any) -> tuple[Any, Any]:
            return self.convert(weights), optax.adam(_LEARNING_RATE).init(self.convert(weights))

        return data.x, jax.jit(start)(data.weights), jax.random.key(0)

    def _step(self, x: jax.Array, state: Any, key: jax.Array) -> list[jax.Array]:
        import optax

        weights, moments = state
        loss, gradients = jax.value_and_grad(self.function, 1)(x, weights, _DROPOUT, key)
        changes, moments = optax.adam(_LEARNING_RATE).update(gradients, moments)
        return jax.tree.leaves((loss, optax.apply_updates(weights, changes), moments))

    def compile(self, data: Data) -> None:
        super().compile(data)
        self._without_dropout = Jitted(
            self.label, lambda x, w: self.function(x, self.convert(w), 0.0, jax.random.key(0))
        )
        self._without_dropout.compile(data)

    def ready(self, data: Data) -> Ready:
        checked = self._without_dropout.ready(data)
        return dataclasses.replace(super().ready(data), results=checked.results)


class _Torch:
    """PyTorch around cuDNN's LSTM. All but the CTC loss, which reads the host, runs as CUDA graphs.

    cuDNN's persistent algorithms take no lengths. So each layer gets a few more inputs that mark
    the padding, with weights that close its gates there. That equals running each row alone.
    """

    _MARKS, _CLOSED = 8, -8.0

    def __init__(self, label: Label) -> None:
        self.label = label
        self._stacks = [
            cudnn.Stack(
                label.variant,
                label.dtype,
                "lstm",
                1,
                _FRAMES // 2,
                _BATCH,
                n + self._MARKS,
                _HIDDEN,
                2,
            )
            for n in (_HIDDEN, 2 * _HIDDEN)
        ]

    def compile(self, data: Data) -> None:
        for stack in self._stacks:
            stack.compile()

    def _model(self, weights: Any) -> tuple[Callable[[Any, float], Any], list[Any]]:
        """From `x` and the dropout rate to log-probabilities `[T, B, V]`, and the weights."""
        t, functional = torch(), torch().nn.functional

        def tensors(kernel: jax.Array, bias: jax.Array) -> list[Any]:
            return [to_torch(w, "float32").contiguous().requires_grad_() for w in (kernel.T, bias)]

        def packed(stack: cudnn.Stack, layer: so.RNNWeights) -> Any:
            assert layer.w_ih is not None
            w_ih = jnp.pad(
                layer.w_ih, ((0, 0), (0, self._MARKS), (0, 0)), constant_values=self._CLOSED
            )
            return stack.pack([dataclasses.replace(layer, w_ih=w_ih)]).requires_grad_()

        convs, head = [tensors(*conv) for conv in weights["convs"]], tensors(*weights["head"])
        lstms = list(map(packed, self._stacks, weights["lstm"]))
        layers = [stack.function() for stack in self._stacks]
        masks = [
            t.tensor(_is_real(*sizes)[:, None], device="cuda")
            for sizes in ((_frames, _FRAMES), (_lengths, _FRAMES // 2))
        ]
        marks = (1 - masks[1]).permute(2, 0, 1).expand(-1, -1, self._MARKS)

        def log_probabilities(x: Any, rate: float) -> Any:
            x = x.mT
            for conv, stride, mask in zip(convs, _STRIDES, masks, strict=True):
                x = functional.gelu(functional.conv1d(x * mask, *conv, stride, 2))
            x = x.permute(2, 0, 1)
            for layer, flat in zip(layers, lstms, strict=True):
                x = functional.dropout(layer(t.cat([x, marks], 2), flat), rate)
            return functional.linear(x, *head).log_softmax(2)

        return log_probabilities, [*convs[0], *convs[1], *lstms, *head]

    def ready(self, data: Data) -> Ready:
        t, x = torch(), to_torch(data.x, "float32")
        model, trained = self._model(data.weights)
        adam = t.optim.Adam(trained, _LEARNING_RATE, fused=True, capturable=True)
        labels, sizes = t.tensor(_labels, device="cuda"), (_lengths.tolist(), _counts.tolist())

        def loss_and_gradient(y: Any, of: Any) -> tuple[Any, Any]:
            loss = t.nn.functional.ctc_loss(y, labels, *sizes, reduction="none").mean()
            return loss.detach(), t.autograd.grad(loss, of)[0]

        def update(y: Any, cotangent: Any) -> None:
            for w, gradient in zip(trained, t.autograd.grad(y, trained, cotangent), strict=True):
                w.grad = gradient.contiguous()
            adam.step()

        stream = t.cuda.Stream()
        t.cuda.synchronize()
        with t.cuda.stream(stream):
            varied = x.clone().requires_grad_()
            results = [a.contiguous() for a in loss_and_gradient(model(varied, 0.0), varied)]
            cotangent = x.new_zeros(_FRAMES // 2, _BATCH, _CLASSES)
            t.cuda.reset_peak_memory_stats()
            before = t.cuda.memory_allocated()
            update(model(x, _DROPOUT), cotangent)
        t.cuda.synchronize()
        peak = t.cuda.max_memory_allocated() - before
        forward, y = captured(lambda: model(x, _DROPOUT), stream)
        backward, _ = captured(lambda: update(y, cotangent), stream, forward.pool())

        def call(inputs: Any = (model, adam, x)) -> None:  # which the graphs need to stay alive
            forward.replay()
            leaf = y.detach().requires_grad_()
            cotangent.copy_(loss_and_gradient(leaf, leaf)[1])
            backward.replay()

        return Ready(
            call, lambda _: t.cuda.synchronize(), lambda: list(map(jnp.from_dlpack, results)), peak
        )


class Recogniser:
    name = "recogniser"

    def data(self) -> Data:
        def layer(seed: int, *shape: int) -> tuple[jax.Array, jax.Array]:
            return normal(seed, shape, np.prod(shape[:-1]) ** -0.5), normal(
                seed + 1, shape[-1:], 0.1
            )

        init = functools.partial(so.init_rnn, num_layers=2, bidirectional=True)
        weights = {
            "convs": [layer(2, _TAPS, _FEATURES, _HIDDEN), layer(4, _TAPS, _HIDDEN, _HIDDEN)],
            "lstm": jax.jit(lambda key: init(key, "lstm", _HIDDEN, _HIDDEN))(jax.random.key(0)),
            "head": layer(6, 2 * _HIDDEN, _CLASSES),
        }
        return Data(normal(1, (_BATCH, _FRAMES, _FEATURES)), weights, jnp.ones(()))

    def reference(self) -> Callable[[jax.Array, Any], jax.Array]:
        def loss(x: jax.Array, weights: Any) -> jax.Array:
            with jax.default_matmul_precision("highest"):
                return _ours(x, weights, 0.0, jax.random.key(0), implementation="xla")

        return loss

    def contenders(self, dtype: str, mode: str) -> Iterator[Contender]:
        if (dtype, mode) != ("float32", "train"):
            return
        yield _TrainingStep(Label(OURS, "", dtype, mode), _ours)
        for unroll in (1, 8):
            label = Label("flax", f"unroll {unroll}", dtype, mode)
            yield _TrainingStep(label, functools.partial(_flax, unroll=unroll), convert=_for_flax)
        for algorithm in cudnn.ALGORITHMS:
            yield _Torch(Label("cudnn", algorithm, dtype, mode))


CASES = [Recogniser()]
