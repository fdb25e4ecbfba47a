"""`python -m jax_seqops`, and what happens on a machine that cannot run the kernels."""

import re

import pytest
from processes import UNOPTIMISED, run

from jax_seqops.__main__ import _fault


def test_the_self_check(tmp_path):
    report = run("-m", "jax_seqops", JAX_SEQOPS_CACHE_DIR=tmp_path, **UNOPTIMISED)
    assert report.count(": ok") == 6 and f"kernel cache: {tmp_path}, 0 kernels" in report
    assert re.search(r"NVRTC: 1\d\.\d+ at /.*libnvrtc", report)
    assert re.search(r"compute capability: (none|\d+\.\d)", report)


def test_the_self_check_names_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    report = run("-m", "jax_seqops", JAX_SEQOPS_CACHE_DIR=tmp_path / "file/cache", **UNOPTIMISED)
    assert report.count(": ok") == 6 and "cannot be written (Not a directory)" in report


@pytest.mark.parametrize(
    "driver, plugin, advice",
    [
        (11_080, 12, "install driver 525"),
        (12_040, 13, r"install driver 580.*jax\[cuda12\]"),
        (12_040, None, r"jax\[cuda12\]"),
        (13_000, None, r"jax\[cuda13\]"),
        (13_000, 12, "sees no GPU"),
    ],
)
def test_the_self_check_says_what_to_do(driver, plugin, advice):
    assert re.search(advice, _fault(driver, plugin))


LOWER_FOR_CUDA = """
import jax, jax_seqops as so

def lower(function):
    traced = jax.jit(jax.grad(lambda x: function(x).sum())).trace(jax.numpy.ones((2, 5, 4)))
    return traced.lower(lowering_platforms=("cuda",)).as_text()

params = so.init_rnn(jax.random.key(0), "lstm", 4, 3)
for function in (
    lambda x: so.dropout(x, 0.1, jax.random.key(0)),
    lambda x: so.lstm(params, x)[0],
    lambda x: so.conv1d(x, x[0, :3, None], groups=4, activation="silu"),
    lambda x: so.ctc_loss(x, [[1], [2]]),
):
    assert "custom_call @jax_seqops" not in lower(function)
lower(lambda x: so.lstm(params, x, implementation="cuda")[0])
"""


def with_card(capability):
    return (
        f"import jax_seqops._core.extension as e; e.local_capabilities = lambda: {{{capability!r}}}"
    )


@pytest.mark.parametrize(
    "machine, nvrtc, advice",
    [
        ("import sys; sys.modules['jax_seqops._kernels'] = None", "", "did not load.*reinstall"),
        (with_card("7.5"), "", 'need compute capability 8.0.*has 7.5.*implementation="xla"'),
        (with_card("8.0"), "/no/libnvrtc.so", "NVRTC did not load.*/no/libnvrtc.so.*pip install"),
        (with_card("99.0"), "", "NVRTC .* is too old.*99.0.*pip install -U"),
    ],
    ids=["no extension", "an old card", "no NVRTC", "a card newer than NVRTC"],
)
def test_plain_jax_runs_with_one_warning(machine, nvrtc, advice):
    code = machine + LOWER_FOR_CUDA
    errors = run("-W", "always::RuntimeWarning", "-c", code, succeeds=False, JAX_SEQOPS_NVRTC=nvrtc)
    assert len(re.findall(f"RuntimeWarning: Running slow plain JAX: .*{advice}", errors)) == 1
    assert errors.count("RuntimeWarning: Running slow plain JAX:") == 1
    assert re.search(f'implementation="cuda" cannot run: .*{advice}', errors)


@pytest.mark.gpu
def test_without_nvrtc_a_gpu_gives_the_same_results():
    code = """
import jax, jax_seqops as so
params, x = so.init_rnn(jax.random.key(0), "gru", 4, 8), jax.numpy.ones((2, 5, 4))
found, expected = (so.gru(params, x, implementation=i)[0] for i in (None, "xla"))
print(abs(found - expected).max())
"""
    assert float(run("-c", code, JAX_SEQOPS_NVRTC="/no/libnvrtc.so")) < 1e-6
