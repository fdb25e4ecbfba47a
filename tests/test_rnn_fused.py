"""The fused kernel, which takes small layers with many rows on Hopper."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernel_lists import array, kernels_of, recurrent
from rnn_cases import check_layer, random_masks, random_state, run, weights
from support import FORMATS, assert_close, assert_equal, lowered_for_cuda, normal

import jax_seqops as so
from jax_seqops._core import extension
from jax_seqops._core.overrides import override

# Format, cell, B, I and H, and the plan: rows, blocks of a cluster, and blocks on a multiprocessor.
# A large batch gives each block several tiles.
VARIANTS = [
    ("bfloat16", "lstm", 3, 1, 5, 8, 1, 3),
    ("float16", "gru", 4501, 20, 40, 16, 1, 2),
    ("bfloat16", "lstm", 70, 100, 64, 32, 1, 1),
    ("float16", "lstm", 1101, 128, 128, 16, 1, 1),
    ("bfloat16", "gru", 37, 72, 90, 8, 1, 1),
    ("float16", "gru", 130, 33, 128, 32, 2, 1),
    ("bfloat16", "lstm", 601, 64, 136, 16, 3, 1),
    ("float16", "lstm", 50, 256, 256, 24, 4, 1),
    ("bfloat16", "gru", 901, 12, 250, 24, 4, 1),
    ("float32", "lstm", 45, 50, 56, 16, 1, 1),
    ("float32", "gru", 801, 7, 120, 24, 2, 1),
]


@pytest.mark.gpu
@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize("case", VARIANTS, ids=str)
def test_variants(hopper, case, masks):
    format, cell, batch, inputs, hidden, rows, blocks, resident = case
    fixed = {"rnn_tiles": rows // 8, "rnn_splits": blocks, "rnn_stack": resident}
    with override(rnn_scope="fused", delays=masks, **fixed):
        outputs, infer = check_layer(
            "cuda", format, cell, batch, 11, hidden, inputs=inputs, masks=masks, bidirectional=True
        )
        assert_close(infer(), outputs, FORMATS[format][2])
        assert_equal(infer(), infer())


@pytest.mark.parametrize("case", VARIANTS, ids=str)
def test_each_variant_has_a_plan_for_both_passes(case):
    format, cell, batch, inputs, hidden, rows, blocks, resident = case
    fixed = {"rnn_tiles": rows // 8, "rnn_splits": blocks, "rnn_stack": resident}
    problem = recurrent(cell, batch, hidden, FORMATS[format][0], inputs=inputs)
    texts = [text for *_, text in kernels_of(*problem, rnn_scope="fused", **fixed)]
    for backward in "01":
        assert any(f"FusedPlan kPlan{{{backward}," in text for text in texts)


@pytest.mark.gpu
@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_one_pass_alone_is_fused(hopper, cell, direction):
    with override(rnn_scope="fused", rnn_pass=direction):
        check_layer("cuda", "float16", cell, 21, 9, 72, call={"reverse": cell == "gru"})


@pytest.mark.gpu
@pytest.mark.parametrize(
    "call, init",
    [
        ({"cell_clip": 0.3, "lengths": None, "reverse": True}, {"use_bias": False}),
        ({"resets": None, "lengths": np.repeat([9, 0, 0, 4, 0], 16)}, {}),
    ],
    ids=["clipped", "empty tiles"],
)
def test_options(hopper, call, init):
    call = {"resets": random_masks(80, 9)["resets"]} | call
    with override(rnn_scope="fused", delays=True):
        check_layer("cuda", "float16", "lstm", 80, 9, 136, masks=False, call=call, **init)


@pytest.mark.gpu
@pytest.mark.parametrize("init", [{"proj_size": 24}, {"skip_input": True}], ids=str)
def test_layers_whose_forward_pass_cannot_fuse(hopper, init):
    with override(rnn_scope="fused", rnn_pass="backward"):
        check_layer("cuda", "float16", "lstm", 21, 9, 40, inputs=40, **init)


@pytest.mark.gpu
def test_a_batch_in_parts_as_for_several_devices(hopper):
    with override(rnn_scope="fused", as_devices=4):
        check_layer("cuda", "float16", "gru", 44, 5, 72, bidirectional=True)


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [72, 200])
def test_a_nan_stays_in_its_row(hopper, hidden):
    params, x = weights("gru", 8, hidden), normal(0, 40, 6, 8, dtype=jnp.bfloat16)

    @jax.jit
    def both_ways(x):
        y, pull_back = jax.vjp(lambda x: run(params, x, random_state(params, 40))[0], x)
        return y, *pull_back(y)

    with override(rnn_scope="fused"):
        clean = both_ways(x)
        x[13, 2, 0] = np.nan
        for found, expected in zip(both_ways(x), clean, strict=True):
            assert_equal(np.delete(found, 13, 0), np.delete(expected, 13, 0))
            assert np.isnan(found[13, -1].astype(np.float32)).all()


@pytest.mark.parametrize(
    "card, batch, options, passes",
    [
        ("h100", 3000, {}, 2),
        ("h100", 16, {}, 0),
        ("h100", 3000, {"dtype": jnp.float32, "precision": "highest"}, 0),
        ("b200", 3000, {}, 0),
    ],
)
def test_the_planner_fuses_many_rows_on_hopper(card, batch, options, passes):
    kernels = kernels_of(*recurrent("gru", batch, 128, inputs=64, **options), card=card)
    fused = {text.split("kBackward")[1][:5] for _, name, text in kernels if "fused" in name}
    assert len(fused) == passes


def test_an_exported_program_leaves_the_products_to_xla(monkeypatch):
    """It may run on another card than the Hopper that exports it."""
    extension.failure()  # which remembers the real cards
    monkeypatch.setattr(extension, "local_capabilities", lambda: {"9.0"})
    step = jax.grad(lambda *args: so.gru(*args)[0].sum(), (0, 1))
    args = weights("gru", 64, 128), array(3000, 32, 64)
    export = jax.export.export(
        jax.jit(step), platforms=["cuda"], disabled_checks=so.export_checks()
    )
    assert lowered_for_cuda(step, *args).count("stablehlo.dot_general") == 1
    assert export(*args).mlir_module().count("stablehlo.dot_general") == 5
