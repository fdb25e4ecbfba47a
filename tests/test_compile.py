"""Every kind of kernel compiles for every card, with either NVRTC. None of this needs a GPU."""

import functools
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernel_lists import (
    CARDS,
    array,
    beam_search,
    compile_in_a_process,
    convolution,
    ctc,
    dropout,
    generated,
    kernels_of,
    recurrent,
    register_on_cpu,
)
from scan_cases import with_gates

import jax_seqops as so
from jax_seqops._core import extension

MOST_STACK_BYTES = 256
HIGHEST = {"dtype": jnp.float32, "precision": "highest"}


@functools.cache
def every_kind(card):
    """The recurrent kernels are those that the planner picks, from the smallest layer up."""
    problems = [
        recurrent("relu", 3000, 3, **HIGHEST),
        recurrent("lstm", 16, 64, jnp.float32, cell_clip=2.0),
        recurrent("gru", 16, 256, jnp.float16, resets=np.zeros((16, 2), bool)),
        recurrent("lstm", 16, 640, inputs=640),
        recurrent("lstm", 16, 256, inputs=256),
        recurrent("lstm", 16, 1024),
        recurrent("gru", 256, 128),
        recurrent("gru", 256, 64, layers=2),
        recurrent("gru", 3000, 128),
        recurrent("lstm", 800, 128, jnp.float32, lengths=np.ones(800, int)),
        recurrent("lstm", 128, 1200),
        recurrent("rnn", 2000, 6000),
        generated("norm_gru", 16, 256),
        generated("two_products", 16, 32),
        generated("leaky", 512, 1024),
        generated("min_gru", 4, 64, jnp.float32),
        convolution(3, 64, 64, activation="gelu"),
        convolution(3, 32, 128, dtype=jnp.float32, resets=True),
        convolution(4, 64, 64, stride=2),
        convolution(7, 16, 24),
        convolution(3, 16, 16, channels_first=True),
        convolution(10, 1, 64, **HIGHEST),
        convolution(4, 64, 64, groups=64, activation="silu"),
        convolution(31, 64, 64, groups=64, dtype=jnp.float16),
        convolution(4, 8, 8, groups=8, channels_first=True),
        convolution(9, 8, 8, groups=8, channels_first=True),
        ctc(256),
        beam_search(),
        dropout(),
    ]
    # In 16 bits, Hopper's planner nearly always prefers the wide kernel to this one.
    streamed = kernels_of(*recurrent("rnn", 256, 1024), card=card, rnn_scope="streamed")
    return sorted(streamed.union(*(kernels_of(*problem, card=card) for problem in problems)))


def test_the_problems_reach_every_kernel_and_scope():
    sources = pathlib.Path(__file__).parents[1].glob("cpp/*/kernels/*.cuh")
    pattern = r"(?s)__global__.*?void\s+(\w+)"
    defined = {name for path in sources for name in re.findall(pattern, path.read_text())}
    kernels = every_kind("h100")
    assert {name.split("<")[0].split("::")[-1] for _, name, _ in kernels} == defined
    passes = {
        found
        for *_, text in kernels
        for found in re.findall(r"(?s)kBackward = (.).*Scope.(.)", text)
    }
    assert len(passes) == 8


def wide_registers(definitions):
    """What a thread has at launch, if all the warpgroups of a WidePlan share an SM's registers."""
    if found := re.search(r"WidePlan kPlan{(.*)}", definitions):
        *_, gemm_groups, _, _, cell_groups, _, _ = map(int, found[1].split(","))
        return 512 // (1 + gemm_groups + cell_groups) // 8 * 8


def fused_registers(definitions):
    """The same for a FusedPlan, whose blocks may share an SM. ptxas may give a lone one more."""
    if found := re.search(r"FusedPlan kPlan{(.*)}", definitions):
        *_, groups, _, _, resident = map(int, found[1].split(","))
        return 512 // (1 + groups) // resident // 8 * 8 if groups * resident > 1 else None


@pytest.mark.parametrize(
    "card, major",
    [
        *((card, 13) for card in CARDS),
        ("a100", 12),
        ("h100", 12),
        *(pytest.param(c, 12, marks=pytest.mark.exhaustive) for c in ("l4", "b200", "rtx5090")),
    ],
)
def test_every_kind_of_kernel_compiles(card, major):
    nvrtc, kernels = extension.pip_nvrtc(major), every_kind(card)
    if not nvrtc:
        pytest.skip(f"needs NVRTC {major}, from the `test` extra")
    compiled = compile_in_a_process(kernels, card, JAX_SEQOPS_NVRTC=nvrtc[0])
    for (_, name, definitions), (_, log) in zip(kernels, compiled, strict=True):
        report = f"{name}\n{definitions}{log}"
        assert f"for '{CARDS[card]}'" in log, report
        assert not re.search("warning|Performance Loss|ignored", log), report
        assert max(map(int, re.findall(r"(\d+) bytes stack frame", log))) <= MOST_STACK_BYTES, (
            report
        )
        # setmaxnreg would wait for ever for registers that the block was never given.
        at_launch = {
            "persistent_recurrence": 128,
            "persistent_scan": 128,
            "streamed_recurrence": 168,
            "wide_recurrence": wide_registers(definitions),
            "wide_scan": wide_registers(definitions),
            "fused_recurrence": fused_registers(definitions),
            "toeplitz_gradients": 128,
        }
        if CARDS[card].endswith("a") and (
            count := at_launch.get(name.split("<")[0].split("::")[-1])
        ):
            assert f"Used {count} registers" in log, report


LAYERS = {
    "lstm": functools.partial(recurrent, "lstm", 16, 256),
    "overlapped input": functools.partial(recurrent, "lstm", 16, 256, inputs=256),
    "fused": lambda steps: recurrent("lstm", 1500, 64, steps=min(steps, 40)),
    "pair": functools.partial(recurrent, "lstm", 4, 16, layers=2),
    "large gru": functools.partial(recurrent, "gru", 8, 800),
    # Its GEMMs really run, so it gets fewer steps.
    "wide lstm": lambda steps: recurrent("lstm", 128, 1200, steps=min(steps, 150)),
    "generated": functools.partial(generated, "norm_gru", 4, 64),
    "narrow dense": functools.partial(convolution, 3, 32, 32),
    "depthwise": functools.partial(convolution, 15, 16, 16, groups=16),
    "channels first": functools.partial(convolution, 3, 32, 32, channels_first=True),
    "depthwise channels first": functools.partial(convolution, 15, 8, 8, 8, channels_first=True),
    "few channels": functools.partial(convolution, 10, 1, 16, stride=5),
    "ctc": lambda steps: ctc(8, steps=steps, labels=steps // 2),
    "beam search": beam_search,
    "dropout": dropout,
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_new_length_needs_no_new_kernel(name):
    short, long = (kernels_of(*LAYERS[name](steps=steps)) for steps in (3, 2100))
    assert short and short == long


def test_a_linear_cell_has_one_set_of_kernels_for_chunks():
    def kernels(steps, batch=32):
        return kernels_of(*generated("min_gru", batch, 256, steps=steps))

    assert kernels(3) == kernels(511) != kernels(512) == kernels(1497)
    assert kernels(3, batch=33) == kernels(512, batch=33)


def call_dropout(*operands):
    register_on_cpu()
    call = jax.ffi.ffi_call(extension.kernels().target_name("dropout"), array(1, 1, 2, 8))
    with jax.default_device(jax.devices("cpu")[0]):
        call(*operands, list_kernels=np.int64(1), as_card="h100").block_until_ready()
    return extension.kernels().take_listed_kernels()


def test_xla_checks_the_number_and_dtypes_of_buffers():
    x, integers = np.zeros((1, 1, 2, 8), jnp.bfloat16), np.zeros((1, 1, 2), np.uint32)
    others = integers, integers, integers, integers.astype(np.float32)
    assert call_dropout(x, *others)
    for operands, message in [
        ((x, *others[:-1]), "Wrong number of arguments"),
        ((x, *others[:-1], integers), "Wrong buffer dtype"),
        ((x.astype(np.float32), *others), "differ in dtype"),
    ]:
        with pytest.raises(jax.errors.JaxRuntimeError, match=message):
            call_dropout(*operands)


@pytest.mark.parametrize("scope", ["", "compact", "wide"])
@pytest.mark.parametrize("gates", [2, 5, 8])
def test_a_generated_cell_has_a_plan_with_any_number_of_gates(scope, gates):
    *given, step = with_gates(gates, jnp.float16, 21, 40)

    def scan(w, h, xs):
        return so.scan(functools.partial(step, w), h, xs, implementation="cuda")[1]

    names = [name for _, name, _ in kernels_of(scan, *given, rnn_scope=scope)]
    assert sum(f"{scope}_scan<" in name for name in names) == 2
