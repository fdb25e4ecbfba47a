"""The manual's code runs, and the public interface stays as released."""

import doctest
import inspect
import pathlib
import re

import api_page
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from api_page import PUBLIC
from flax import nnx

import jax_seqops

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
IMPORTS = {"jax": jax, "jnp": jnp, "np": np, "so": jax_seqops}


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


def public_signatures():
    for name, value in PUBLIC.items():
        if not inspect.isclass(value):
            yield api_page.signature(name, value)
            continue
        for method in ("__init__", *api_page.METHODS):
            if any(method in vars(base) for base in value.__mro__):
                yield api_page.signature(f"{name}.{method}", getattr(value, method))


def test_the_public_signatures_are_the_released_ones():
    """A line of that file may gain arguments with defaults, and may not change otherwise."""
    assert list(public_signatures()) == (ROOT / "tests/signatures.txt").read_text().splitlines()


def test_the_reference_is_current():
    assert api_page.PAGE.read_text() == api_page.text(), "run `make reference`"
