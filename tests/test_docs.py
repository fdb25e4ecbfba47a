"""The manual's code runs, and the public interface stays as released."""

import doctest
import inspect
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_seqops
import jax_seqops.linen
import jax_seqops.nnx

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
IMPORTS = {"jax": jax, "jnp": jnp, "np": np, "so": jax_seqops}
MODULES = [jax_seqops, jax_seqops.interop, jax_seqops.compat, jax_seqops.nnx, jax_seqops.linen]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in MODULES
    for name in module.__all__
    if callable(getattr(module, name))
}


@pytest.fixture(autouse=True)
def default_promotion():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs_and_its_links_lead_somewhere(page):
    names = {} if page.name == "README.md" else dict(IMPORTS)
    for block in re.findall(r"(?s)```python\n(.*?)```", page.read_text()):
        exec(block, names)
    for link in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text()):
        assert (page.parent / link).exists(), link


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstrings_example_runs(name):
    names = IMPORTS | {"jax_seqops": jax_seqops, "nnx": nnx}
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, 0)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted and not result.failed


def signature(name, function):
    def bare(parameter):
        default = parameter.default
        if (
            not isinstance(default, int | float | str | tuple | None)
            and default is not parameter.empty
        ):
            default = ...
        return parameter.replace(annotation=parameter.empty, default=default)

    return f"{name}{inspect.Signature(map(bare, inspect.signature(function).parameters.values()))}"


def public_signatures():
    for name, value in PUBLIC.items():
        if not inspect.isclass(value):
            yield signature(name, value)
            continue
        for method in ("__init__", "__call__", "from_params", "output_lengths", "gate"):
            if any(method in vars(base) for base in value.__mro__):
                yield signature(f"{name}.{method}", getattr(value, method))


def test_the_public_signatures_are_the_released_ones():
    """A line of that file may gain arguments with defaults, and may not change otherwise."""
    assert list(public_signatures()) == (ROOT / "tests/signatures.txt").read_text().splitlines()
