"""Each recurrent kernel and each of its variants, forced; and the planner, which needs no GPU."""

import contextlib
import itertools

import jax
import numpy as np
import pytest
from rnn_cases import CELLS, check_layer, random_masks, run, weights
from support import FORMATS, assert_close, assert_equal, normal, random_cotangents, with_gradients

import jax_seqops as so
from jax_seqops._core import extension
from jax_seqops._core.overrides import override
from jax_seqops._rnn.products import Products

# name: (multiprocessors, shared memory in KB)
LIMITS = {"h100": (132, 227), "a100": (108, 163), "l4": (58, 99), "rtx5090": (170, 99)}
# Blocks that serve several tiles: scope, tiles, cell, B and H.
CROWDED = [
    ("block", 2, "lstm", 1101, 24),
    ("block", 5, "gru", 3001, 16),
    ("cluster", 2, "gru", 601, 24),
    ("cluster", 7, "lstm", 1101, 56),
    ("cluster", 3, "lstm", 301, 248),
    ("grid", 2, "lstm", 601, 24),
    ("grid", 6, "gru", 2201, 24),
    ("grid", 3, "lstm", 151, 376),
]
CROWDED_STEPS = 13
# Format, cell, B, T and H. A large batch gives each block several tiles, of both directions.
COMPACT = [
    ("bfloat16", "lstm", 3, 11, 40),
    ("bfloat16", "lstm", 601, 6, 128),
    ("float16", "gru", 1301, 9, 100),
    ("float32", "gru", 11, 8, 56),
    ("float32", "relu", 9001, 3, 4),
    ("highest", "lstm", 301, 5, 24),
    ("float16", "rnn", 5, 13, 168),
]
# The wide kernel's ways to divide a step: format, cell, B, H, and then these.
WIDE_CHOICES = ("tiles", "stack", "splits", "sharers")
WIDE = [
    ("bfloat16", "lstm", 5, 200, 1, 1, 1, 1),
    ("float16", "gru", 70, 504, 1, 1, 8, 1),
    ("bfloat16", "rnn", 301, 520, 2, 1, 2, 1),
    ("float32", "lstm", 130, 328, 1, 2, 4, 1),
    ("float16", "lstm", 901, 264, 2, 2, 1, 1),
    ("bfloat16", "gru", 1101, 136, 6, 1, 2, 1),
    ("float32", "gru", 150, 1800, 2, 1, 2, 1),
    ("float16", "lstm", 1501, 520, 5, 2, 2, 1),
    ("float16", "gru", 401, 1000, 2, 2, 1, 2),
    ("float16", "gru", 101, 1000, 2, 2, 2, 2),
    ("float32", "gru", 101, 904, 1, 1, 2, 2),
]


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("scope", ["block", "cluster", "grid", "streamed"])
def test_every_scope(scope, cell, format):
    with override(rnn_scope=scope):
        outputs, infer = check_layer("cuda", format, cell, 11, 9, 72, bidirectional=True)
        assert_close(infer(), outputs, FORMATS[format][2])


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("case", COMPACT, ids=str)
def test_the_compact_kernel(case, count):
    format, cell, batch, steps, hidden = case
    with override(rnn_scope="compact", rnn_units_per_thread=count, delays=cell == "gru"):
        _, infer = check_layer("cuda", format, cell, batch, steps, hidden, bidirectional=True)
        assert_equal(infer(), infer())


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("cell", CELLS)
def test_the_wide_kernel(hopper, cell, format):
    test_every_scope("wide", cell, format)


@pytest.mark.gpu
@pytest.mark.parametrize("delays", [False, True])
@pytest.mark.parametrize("case", WIDE, ids=str)
def test_wide_variants(hopper, case, delays):
    format, cell, batch, hidden, *choices = case
    fixed = {f"rnn_{name}": n for name, n in zip(WIDE_CHOICES, choices, strict=True)}
    with override(rnn_scope="wide", delays=delays, **fixed):
        _, infer = check_layer("cuda", format, cell, batch, 7, hidden)
        assert_equal(infer(), infer())


@pytest.mark.gpu
def test_several_clusters_multicast_the_same_weights(hopper):
    """Only the forward pass has such plans."""
    with override(rnn_scope="wide", rnn_sharers=2, rnn_pass="forward", delays=True):
        check_layer("cuda", "float16", "lstm", 1001, 5, 904)


@pytest.mark.parametrize("backward", [False, True])
def test_wide_variants_keep_their_data_in_every_way(backward):
    streams, states, copies = set(), set(), set()
    for format, cell, batch, hidden, *choices in WIDE:
        fixed = {"scope": "wide", **dict(zip(WIDE_CHOICES, choices, strict=True))}
        found = plan("h100", hidden, batch, backward, cell, 2 * (format == "float32"), **fixed)
        streams.add(found["streamed_stages"] > 0)
        states.add(found["holds_states"])
        copies.add(found["sums_copies"])
    assert streams == states == {False, True}
    assert copies == ({1, 2} if backward else {1})
    assert plan("h100", 904, 1001, scope="wide", sharers=2)["groups_per_layer"] > 2


def plan(card, hidden, batch=16, backward=False, cell="lstm", format=0, **fixed):
    return extension.kernels().rnn_plan(card, cell, format, backward, batch, hidden, **fixed)


def kind_of(found):
    return "in shared memory" if found["shared_slots"] else min(found["passes"], 3)


def variants(scope, backward, format):
    """A small layer for each way that the GEMM warps can hold their weights in `scope`."""
    kinds = itertools.product(range(1, 5), (1, 2, 3, "in shared memory"))
    for index, (stack, kind) in enumerate(kinds):
        counts, cells = (
            [2, 4, 1, 2][index % 3 :],
            ["lstm", "gru", "rnn", "lstm", "gru"][index // 3 % 3 :],
        )
        splits = [8, 4, 2, 1, 2][(index + stack) % 4 :]
        for count, split, cell, hidden in itertools.product(
            counts, splits, cells, (16, 56, 120, 184, 248, 376, 632, 1000)
        ):
            fixed = {"scope": scope, "stack": stack, "units_per_thread": count, "splits": split}
            with contextlib.suppress(RuntimeError):
                if kind_of(plan("h100", hidden, 37, backward, cell, format, **fixed)) == kind:
                    yield cell, hidden, {f"rnn_{name}": value for name, value in fixed.items()}
                    break


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["bfloat16", "float32"])
@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("scope", ["block", "cluster", "grid"])
def test_persistent_variants_agree_with_the_streamed_kernel(scope, direction, format):
    masks, (dtype, _, _, tolerance) = random_masks(37, 7), FORMATS[format]
    chosen = list(variants(scope, direction == "backward", 2 * (format == "float32")))
    # A grid's 16-bit sums fill their packets only with a stack of four.
    assert len(chosen) >= (
        4 if (scope, direction, format) == ("grid", "backward", "bfloat16") else 7
    )

    def both_ways(params, x, fixed):
        with override(**fixed):
            y, pull_back = jax.vjp(lambda x: run(params, x, implementation="cuda", **masks)[0], x)
            return y, pull_back(x)

    @jax.jit
    def run_all(layers):
        return [
            (
                both_ways(*layer, fixed | {"rnn_pass": direction}),
                both_ways(*layer, {"rnn_scope": "streamed"}),
            )
            for layer, (*_, fixed) in zip(layers, chosen, strict=True)
        ]

    layers = [
        (weights(cell, h, h, skip_input=True), normal(0, 37, 7, h, dtype=dtype))
        for cell, h, _ in chosen
    ]
    found = dict(zip(map(str, chosen), run_all(layers), strict=True))
    assert_close(*({name: pair[i] for name, pair in found.items()} for i in (0, 1)), tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "format, cell, batch, hidden",
    [
        ("bfloat16", "lstm", 32, 512),
        ("bfloat16", "lstm", 130, 384),
        ("float16", "gru", 50, 650),
        ("bfloat16", "lstm", 16, 768),
        ("bfloat16", "lstm", 40, 1024),
        ("float16", "rnn", 3, 2100),
        ("bfloat16", "gru", 140, 2048),
        ("float32", "lstm", 32, 256),
        ("float32", "lstm", 9, 520),
        ("highest", "gru", 17, 1000),
        ("highest", "lstm", 70, 1500),
    ],
)
def test_large_layers(format, cell, batch, hidden):
    check_layer("cuda", format, cell, batch, 5, hidden)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["bfloat16", "highest"])
@pytest.mark.parametrize("scope, tiles, cell, batch, hidden", CROWDED)
def test_blocks_that_serve_several_tiles(scope, tiles, cell, batch, hidden, format):
    with override(rnn_scope=scope, rnn_tiles=tiles):
        _, infer = check_layer("cuda", format, cell, batch, CROWDED_STEPS, hidden)
        assert_equal(infer(), infer())


@pytest.mark.gpu
@pytest.mark.parametrize(
    "scope, tiles, cell, batch, hidden", [*CROWDED, ("streamed", 0, "gru", 140, 264)]
)
def test_random_delays_bring_out_no_race(scope, tiles, cell, batch, hidden):
    with override(rnn_scope=scope, rnn_tiles=tiles, delays=True):
        check_layer("cuda", "bfloat16", cell, batch, CROWDED_STEPS, hidden)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "scope", ["compact", "block", "cluster", "grid", "streamed", "wide", "fused"]
)
def test_instances_with_their_own_weights(request, scope):
    precision, tolerance = "highest", 3e-5
    if scope in ("wide", "fused"):  # which have no exact GEMM
        request.getfixturevalue("hopper")
        _, precision, _, tolerance = FORMATS["float32"]
    params = jax.tree.map(
        lambda *w: jax.numpy.stack(w), *(weights("gru", 4, 32, seed) for seed in range(3))
    )
    args = params, normal(1, 3, 5, 6, 4)

    def layer(implementation):
        return jax.vmap(
            lambda p, x: so.gru(p, x, precision=precision, implementation=implementation)
        )

    cotangents = random_cotangents(layer("xla"), args)
    with override(rnn_scope=scope):
        found, expected = (with_gradients(layer(i), args, cotangents) for i in ("cuda", "xla"))
    assert_close(found, expected, tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("batch, steps, hidden", [(2, 300, 40), (64, 64, 256)])
def test_each_form_of_float32_product(batch, steps, hidden):
    check_layer("cuda", "float32", "lstm", batch, steps, hidden, inputs=hidden, bidirectional=True)


@pytest.mark.parametrize("batch, steps, directions", [(3, 5, 2), (7, 601, 2), (66, 1001, 1)])
def test_weight_gradient_sums_over_all_positions(batch, steps, directions):
    x, d_gates = (normal(width, batch, steps, directions, width) for width in (256, 1024))
    products = Products(x.dtype, False, False, steps, 2**30)
    found = jax.jit(lambda *arrays: products.weight_gradient(*arrays, x.dtype))(x, d_gates)
    expected = [np.tensordot(x[:, :, d], d_gates[:, :, d], 2 * [(0, 1)]) for d in range(directions)]
    assert_close(found, np.stack(expected), FORMATS["float32"][3])


@pytest.mark.parametrize("backward", [False, True])
def test_each_size_finds_its_scope(backward):
    scopes = [plan("h100", hidden, backward=backward)["scope"] for hidden in (32, 384, 1024, 2560)]
    assert scopes == ["compact", "cluster", "grid", "wide"]
    assert plan("h100", 1200, 128, backward)["scope"] == "wide"
    assert plan("a100", 2560, backward=backward)["scope"] == "streamed"
    assert plan("a100", 384, backward=backward)["scope"] == "grid"


@pytest.mark.parametrize("card", LIMITS)
def test_plans_cover_the_problem_within_the_device(card):
    multiprocessors, shared_kilobytes = LIMITS[card]
    sizes = itertools.product(
        range(8, 1100, 56), (1, 9, 300), (False, True), ("gru", "rnn"), (0, 2)
    )
    for hidden, batch, *rest in sizes:
        found = plan(card, hidden, batch, *rest)
        if found["scope"] != "streamed":
            assert (
                (found["blocks"] - 1) * found["units"] < hidden <= found["blocks"] * found["units"]
            )
            assert found["groups_per_layer"] * found["tiles"] * found["rows"] >= batch
            assert found["shared_bytes"] <= 1024 * shared_kilobytes
            resident = found.get("resident_blocks") or 1
            assert found["all_blocks"] * found["groups_at_once"] <= resident * multiprocessors
        elif card in ("h100", "a100"):
            assert hidden > (384 if batch == 300 else 512)


@pytest.mark.parametrize("card", LIMITS)
def test_the_workspace_is_enough_on_any_card(card):
    for hidden, batch in itertools.product((136, 1024, 2688, 3072, 5376), (1, 128, 256, 640, 896)):
        assert plan(card, hidden, batch, True, "rnn", scope="streamed")["fits_workspace"]
