"""Problems that are large along one axis, for comparing scratch memory with plain JAX's."""

import functools

import jax
import jax.numpy as jnp

import jax_seqops as so

SPARE_BYTES = 64e6


def array(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def recurrent(cell, batch, steps, hidden, inputs=8, members=0, dtype=jnp.float32):
    init = functools.partial(so.init_rnn, cell=cell, input_size=inputs, hidden_size=hidden)
    keys = jax.eval_shape(lambda: jax.random.split(jax.random.key(0), members or ()))

    def layer(params, x, implementation):
        call = functools.partial(getattr(so, cell), implementation=implementation)
        return (jax.vmap(call) if members else call)(params, x)[0]

    params = jax.eval_shape(jax.vmap(init) if members else init, keys)
    return layer, params, array(*[members] * bool(members), batch, steps, inputs, dtype=dtype)


def convolution(batch, steps, inputs, outputs, taps, groups=1, members=0, dtype=jnp.float32):
    def layer(kernel, x, implementation):
        call = functools.partial(so.conv1d, x, groups=groups, implementation=implementation)
        return (jax.vmap(call) if members else call)(kernel)

    kernel = array(*[members] * bool(members), taps, inputs // groups, outputs)
    return layer, kernel, array(batch, steps, inputs, dtype=dtype)


def label_sets(sets, frames, classes, width, dtype=jnp.float32):
    def losses(scale, x, implementation):
        labels = jnp.arange(sets * width).reshape(sets, width) % (classes - 1) + 1
        loss = functools.partial(so.ctc_loss, x * scale, implementation=implementation)
        return jax.vmap(loss)(labels)

    return losses, array(dtype=dtype), array(frames, classes, dtype=dtype)


def dropout_samples(samples, size, dtype=jnp.float32):
    def draw(scale, x, implementation):
        drop = functools.partial(so.dropout, x * scale, 0.5, implementation=implementation)
        return jax.vmap(drop)(jax.random.split(jax.random.key(0), samples))

    return draw, array(dtype=dtype), array(size // 1024, 1024, dtype=dtype)


def step_of(problem, train, implementation):
    """The function, and the shapes of its arguments."""
    function, *args = problem

    def forward(*args):
        return function(*args, implementation)

    def backward(weights, x, cotangent):
        y, pull_back = jax.vjp(forward, weights, x)
        return y, pull_back(cotangent)

    return (backward, [*args, jax.eval_shape(forward, *args)]) if train else (forward, args)


def check_scratch(problem, train, implementation="cuda"):
    """Compiles the problem without running it. Ours may need twice plain JAX's, and 64 MB."""
    ours, plain = (
        jax.jit(step).lower(*args).compile().memory_analysis().temp_size_in_bytes
        for step, args in (step_of(problem, train, i) for i in (implementation, "xla"))
    )
    assert ours <= 2 * plain + SPARE_BYTES, f"{ours / 1e6:.0f} MB against {plain / 1e6:.0f}"
