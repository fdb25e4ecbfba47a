"""Data parallelism on four host devices, and on two processes."""

import contextlib
import ctypes
import functools
import pathlib
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import kernel_lists
import numpy as np
import pytest
from jax.sharding import AxisType
from op_cases import CASES
from support import assert_close, assert_equal, normal

import jax_seqops as so
from jax_seqops._core import extension
from jax_seqops._core.ffi import Shared
from jax_seqops._core.layout import Result
from jax_seqops._core.op import Op
from jax_seqops._core.overrides import override

HERE = pathlib.Path(__file__).parent
STYLES = ["auto", "explicit", "shard_map"]


@contextlib.contextmanager
def mesh_of(style, shape=(4,), names=("data",)):
    kind = AxisType.Auto if style == "auto" else AxisType.Explicit
    with jax.set_mesh(
        jax.make_mesh(shape, names, (kind,) * len(shape), devices=jax.devices("cpu"))
    ):
        yield


def on_one_device(function, *args):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(function)(*args))


def step_of(loss):
    return jax.value_and_grad(loss, (0, 1))


def sharded_step(style, loss, weights, *rows):
    """The compiled training step, and its arguments."""
    specs = jax.P(), *[jax.P("data")] * len(rows)
    args = [jax.device_put(a, spec) for a, spec in zip((weights, *rows), specs, strict=True)]
    total = loss
    if style == "shard_map":
        total = jax.shard_map(
            lambda *a: jax.lax.psum(loss(*a), "data"), in_specs=specs, out_specs=jax.P()
        )
    return jax.jit(step_of(total)).lower(*args).compile(), args


def assert_nothing_is_gathered(compiled):
    assert not re.findall("all-gather|all-to-all|collective-permute", compiled.as_text())


@pytest.fixture(scope="module")
def cpu_handlers(tmp_path_factory):
    path = tmp_path_factory.mktemp("handlers") / "handlers.so"
    flags = ["-std=c++17", "-shared", "-fPIC", "-w", f"-I{jax.ffi.include_dir()}"]
    subprocess.run(["g++", *flags, HERE / "cpu_handlers.cc", "-o", path], check=True)
    library, scale = ctypes.CDLL(path), extension.kernels().target_name("scale")
    jax.ffi.register_ffi_target(scale, jax.ffi.pycapsule(library.scale_handler), platform="cpu")
    kernel_lists.register_on_cpu()
    jax.ffi.register_ffi_target_as_batch_partitionable(scale)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("name", CASES)
def test_single_device_results(name, style):
    args, loss = CASES[name].arguments(batch=8), CASES[name].loss(None)
    whole = loss
    if (name, style) == ("dropout", "shard_map"):  # One key gives every shard the same mask.

        def whole(weights, x, rows):
            return sum(loss(weights, part, rows) for part in jnp.split(x, 4))

    expected = on_one_device(step_of(whole), *args)
    with mesh_of(style):
        compiled, args = sharded_step(style, loss, *args)
        assert_close(compiled(*args), expected, 3e-5)
    assert_nothing_is_gathered(compiled)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("name", CASES)
def test_each_custom_call_sees_only_its_share(cpu_handlers, name, style):
    with mesh_of(style), override(handlers_on_any_platform=True):
        compiled, _ = sharded_step(style, CASES[name].loss(None), *CASES[name].arguments(batch=28))
    assert_nothing_is_gathered(compiled)
    calls = re.findall(
        r'target="jax_seqops_\w+", operand_layout_constraints={\w+\[(\d+,\d+,\d+)',
        compiled.as_text(),
    )
    assert calls == ["1,1,7"] * len(CASES[name].handlers)


def launch_scale(launch, a, b, w):
    total = None if b is None else Result(w.shape, w.dtype, shared=True)
    operands = [a, a if b is None else b, Shared(w)]
    return launch("scale", operands, [Result(w.shape, w.dtype), total], {})


SCALE = Op(
    "scale",
    shared=("w",),
    results=lambda _, shapes: {"y": Result(shapes["w"].shape, shapes["w"].dtype)},
    reference=lambda _, x, w: {"y": x * w[None]},
    forward=lambda _, launch, o, save: ({"y": launch_scale(launch, o["x"], None, o["w"])[0]}, {}),
    backward=lambda _, launch, o, saved, d: dict(
        zip("xw", launch_scale(launch, d["y"], o["x"], o["w"]), strict=True)
    ),
)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("members", [False, True])
def test_a_partitioned_handler_computes_the_whole(cpu_handlers, style, members):
    def loss(implementation):
        def one(w, x):
            return jnp.sin(SCALE(None, implementation, x=x, w=w)["y"]).sum()

        return (lambda w, x: jax.vmap(one, (0, None))(w, x).sum()) if members else one

    args = normal(0, *[3] * members, 5), normal(1, 8, 5)
    expected = on_one_device(step_of(loss("xla")), *args)
    with mesh_of(style), override(handlers_on_any_platform=True):
        compiled, args = sharded_step(style, loss("cuda"), *args)
        assert_close(compiled(*args), expected, 1e-5)
    assert_nothing_is_gathered(compiled)


@pytest.mark.parametrize("style", STYLES[:2])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "slices, spec",
    [
        pytest.param(3, jax.P(None, "data"), marks=pytest.mark.exhaustive),
        (4, jax.P(None, "data")),
        (4, jax.P("data")),
    ],
    ids=str,
)
def test_vmap_over_data_gathers_nothing(cpu_handlers, name, style, slices, spec):
    weights, *rows = CASES[name].arguments(batch=slices * 8)
    rows = [array.reshape(slices, 8, *array.shape[1:]) for array in rows]

    def compile_step():
        loss = jax.vmap(CASES[name].loss(None), (None, 0, 0))
        return jax.jit(step_of(lambda *a: loss(*a).sum())).lower(*args).compile()

    args = weights, *rows
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.device_get(compile_step()(*args))
    with mesh_of(style):
        args = jax.device_put(weights, jax.P()), *jax.device_put(rows, spec)
        compiled = compile_step()
        assert_close(compiled(*args), expected, 3e-5)
        assert_nothing_is_gathered(compiled)
        with override(handlers_on_any_platform=True):
            assert_nothing_is_gathered(compile_step())


@pytest.mark.parametrize(
    "function, kernel, options",
    [
        (so.conv1d, (5, 32, 6), {"stride": 3, "dilation": 2, "padding": (9, 1), "groups": 2}),
        (so.conv_transpose1d, (4, 3, 64), {"stride": 2, "padding": 5, "groups": 2}),
        (so.conv1d, (3, 64, 256), {}),
    ],
    ids=["strided", "transposed", "wide"],
)
@pytest.mark.parametrize("members", [False, True])
def test_no_convolution_gathers_under_vmap(cpu_handlers, members, function, kernel, options):
    def loss(kernel, x):
        layers = jax.vmap(functools.partial(function, **options), (0, 0 if members else None))
        return jnp.sin(layers(x, kernel)).sum()

    args = normal(0, *[2] * members, *kernel, scale=0.1), normal(1, 2, 4, 12, 64)
    expected = on_one_device(step_of(loss), *args)
    with mesh_of("auto"):
        args = jax.device_put(args, (jax.P(), jax.P(None, "data")))
        compiled = jax.jit(step_of(loss)).lower(*args).compile()
        assert_close(compiled(*args), expected, 3e-5)
        assert_nothing_is_gathered(compiled)
        with override(handlers_on_any_platform=True):
            assert_nothing_is_gathered(jax.jit(step_of(loss)).lower(*args).compile())


@pytest.mark.parametrize("style", STYLES[:2])
@pytest.mark.parametrize("sharded", [(0,), (1,), (2,), (3,), (0, 2), (3, 1), (2, 3)], ids=str)
def test_any_axes_of_nested_vmaps_may_be_sharded(cpu_handlers, style, sharded):
    def loss(implementation):
        def one(w, x):
            return jnp.sin(SCALE(None, implementation, x=x, w=w)["y"]).sum()

        nested = jax.vmap(jax.vmap(jax.vmap(one, (None, 0))), (None, 0))
        return lambda w, x: nested(w, x).sum()

    args = normal(0, 2, 5), normal(1, 4, 2, 6, 4, 5)
    expected = on_one_device(step_of(loss("xla")), *args)
    spec = [dict(zip(sharded, ("data", "model"), strict=False)).get(axis) for axis in range(4)]
    with mesh_of(style, (2, 2), ("data", "model")), override(handlers_on_any_platform=True):
        args = jax.device_put(args, (jax.P(spec[1]), jax.P(*spec)))
        compiled = jax.jit(step_of(loss("cuda"))).lower(*args).compile()
        assert_close(compiled(*args), expected, 1e-5)
    assert_nothing_is_gathered(compiled)


def test_a_device_has_one_problem_and_one_copy_of_the_weights(cpu_handlers):
    with mesh_of("auto", (2, 2), ("data", "model")), override(handlers_on_any_platform=True):
        case = CASES["gru"]
        compiled, _ = sharded_step("auto", case.loss(None), *case.arguments(batch=28))
    assert_nothing_is_gathered(compiled)
    calls = [line for line in compiled.as_text().splitlines() if 'target="jax_seqops' in line]
    assert len(calls) == 2
    for call in calls:
        gates, w_hh = re.findall(r"f32\[([\d,]+)\]", call.split("operand_layout_constraints")[1])[
            :2
        ]
        assert (gates, w_hh) == ("1,2,7,6,1,24", str(8 * 24))
        assert "group_axes = 1 " in call and "part_axes = 1 " in call


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_the_kernels_join_the_parts_of_a_batch(name):
    case = CASES[name]
    members = jax.tree.map(lambda *w: np.stack(w), *(case.make_weights(seed) for seed in (0, 1)))
    _, *rows = case.arguments(batch=6 * 8)
    rows = [array.reshape(6, 8, *array.shape[1:]) for array in rows]

    def steps(implementation):
        def one(weights, *rows):
            return jax.vmap(case.loss(implementation), (None, 0, 0))(weights, *rows).sum()

        def ensemble(*args):
            return jax.vmap(one, (0, None, None))(*args).sum()

        first = jax.tree.map(lambda w: w[0], members)
        return step_of(one)(first, *rows), step_of(ensemble)(members, *rows)

    with override(as_devices=4):
        found = jax.jit(lambda: steps("cuda"))()
    assert_close(found, jax.jit(lambda: steps("xla"))(), 3e-5)


@pytest.mark.parametrize("style", STYLES[:2])
@pytest.mark.parametrize("name", ["gru", "conv", "ctc", "dropout"])
def test_other_axes_may_be_sharded_too(name, style):
    (weights, x, rows), step = CASES[name].arguments(), step_of(CASES[name].loss(None))
    expected = on_one_device(step, weights, x, rows)
    with mesh_of(style, (2, 2), ("data", "model")):
        x, rows = jax.device_put((x, rows), (jax.P("data", None, "model"), jax.P("data")))
        assert_close(jax.jit(step)(weights, x, rows), expected, 3e-5)


@pytest.mark.parametrize("style", STYLES[:2])
def test_an_ensemble_spread_over_devices(style):
    case = CASES["gru"]
    args = jax.tree.map(lambda *a: np.stack(a), *(case.arguments(seed) for seed in range(4)))
    step = jax.vmap(step_of(case.loss(None)))
    expected = on_one_device(step, *args)
    with mesh_of(style):
        args = jax.device_put(args, jax.P("data"))
        compiled = jax.jit(step).lower(*args).compile()
        assert_close(compiled(*args), expected, 3e-5)
    assert_nothing_is_gathered(compiled)


@pytest.mark.parametrize("style", STYLES[:2])
@pytest.mark.parametrize("spec", [jax.P("data"), jax.P(None, "data")])
def test_shards_draw_independent_parts_of_one_mask(style, spec):
    def drop(x):
        return so.dropout(x, 0.5, jax.random.key(0))

    x = np.ones((64, 1024), np.float32)
    expected = on_one_device(drop, x)
    with mesh_of(style):
        y = jax.jit(drop)(jax.device_put(x, spec))
    assert_equal(y, expected)
    shards = np.stack([np.ravel(shard.data) for shard in y.addressable_shards])
    assert abs(np.corrcoef(shards) - np.eye(4)).max() < 5 / shards.shape[1] ** 0.5


def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    workers = [
        subprocess.Popen([sys.executable, HERE / "distributed_worker.py", address, str(rank)])
        for rank in (0, 1)
    ]
    try:
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("name", ["gru", "conv", "ctc"])
def test_forward_mode(name, style):
    (weights, x, rows), loss = CASES[name].arguments(batch=8), CASES[name].loss(None)

    def slope(weights, x, rows):
        return jax.jvp(lambda *a: loss(*a, rows), (weights, x), (weights, x))[1]

    expected, specs = on_one_device(slope, weights, x, rows), (jax.P(), *[jax.P("data")] * 2)
    total = slope
    if style == "shard_map":
        total = jax.shard_map(
            lambda *a: jax.lax.psum(slope(*a), "data"), in_specs=specs, out_specs=jax.P()
        )
    with mesh_of(style):
        args = map(jax.device_put, (weights, x, rows), specs)
        assert_close(jax.jit(total)(*args), expected, 3e-5)


@pytest.mark.parametrize("style", STYLES)
def test_beam_search(cpu_handlers, style):
    model, logits = so.LanguageModel.from_words(["ab", "b"], "- ab"), normal(0, 8, 6, 4)

    def search(logits, model):
        return so.ctc_beam_search(logits, top_paths=2, language_model=model)

    expected, specs = on_one_device(search, logits, jax.device_get(model)), (jax.P("data"), jax.P())
    if style == "shard_map":
        search = jax.shard_map(search, in_specs=specs, out_specs=specs[0])
    with mesh_of(style):
        args = list(map(jax.device_put, (logits, model), specs))
        assert_equal(jax.jit(search)(*args).tokens, expected.tokens)
        with override(handlers_on_any_platform=True):
            compiled = jax.jit(lambda *a: search(*a)).lower(*args).compile()
    assert_nothing_is_gathered(compiled)
    assert re.search(
        r'beam_search_v1", operand_layout_constraints={f32\[1,1,2,', compiled.as_text()
    )


@pytest.mark.parametrize("style", ["explicit", "shard_map"])
def test_a_scan_with_three_axes_and_a_counter(style):
    def loss(w, h, x, implementation=None):
        def step(carry, x):
            h, count = carry
            return (jnp.tanh(h * w + x[:, None] / count), count + 1), count

        (h, _), counts = so.scan(step, (h, 1.0), x.swapaxes(0, 1), implementation=implementation)
        return h.sum() * counts.sum()

    args = normal(0, 1, 3, 12), normal(1, 4, 3, 12), normal(2, 4, 5, 12)
    expected = on_one_device(step_of(functools.partial(loss, implementation="xla")), *args)
    with mesh_of(style):
        compiled, sharded = sharded_step(style, loss, *args)
        assert_close(compiled(*sharded), expected, 1e-5)


@pytest.mark.parametrize("style", STYLES)
def test_a_scan_with_a_branch_a_loop_and_a_key(style):
    def loss(w, h, x, implementation=None):
        def step(carry, _):
            t, key, h = carry

            def twice():
                return jax.lax.fori_loop(0, 2, lambda _, h: jnp.tanh(h @ w + x[:, t]), h)

            h = jax.lax.cond(jax.random.bernoulli(key), twice, lambda: h / 2)
            return (t + 1, jax.random.split(key)[0], h), None

        init = 0, jax.random.key(0), h
        assert so.explain_scan(step, init, length=5).startswith("Fused")
        return so.scan(step, init, length=5, implementation=implementation)[0][2].sum()

    args = normal(0, 12, 12, scale=0.3), normal(1, 4, 12), normal(2, 4, 5, 12)
    expected = on_one_device(step_of(functools.partial(loss, implementation="xla")), *args)
    assert expected[1][0].any()
    with mesh_of(style):
        compiled, sharded = sharded_step(style, loss, *args)
        assert_close(compiled(*sharded), expected, 1e-5)


def test_a_scans_matrix_may_be_sharded():
    def loss(w, h, **options):
        def step(h, _):
            a, b, c = jnp.split(jnp.dot(h, w, **options), 3, -1)
            return jnp.tanh(a * b + c), None

        return so.scan(step, h, length=3)[0].sum()

    w, h = normal(0, 8, 24, scale=0.3), normal(1, 4, 8)
    expected = on_one_device(step_of(loss), w, h)
    with mesh_of("explicit", (2, 2), ("data", "model")):
        args = jax.device_put((w, h), (jax.P(None, "model"), jax.P("data")))
        sharded = functools.partial(loss, out_sharding=jax.P("data"))
        assert_close(jax.jit(step_of(sharded))(*args), expected, 1e-5)
