"""Switches for tests and tuning, which reach every handler as FFI attributes.

They are read while tracing, so they do not affect a function that `jit` has already traced.
"""

import contextlib
import contextvars
from collections.abc import Iterator

type Overrides = tuple[tuple[str, bool | int | str], ...]

_current: contextvars.ContextVar[Overrides] = contextvars.ContextVar("overrides", default=())


def current() -> Overrides:
    return _current.get()


@contextlib.contextmanager
def override(**attributes: bool | int | str) -> Iterator[None]:
    """Adds `attributes` to the handlers' calls. `docs/testing.md` lists them."""
    token = _current.set(tuple((dict(current()) | attributes).items()))
    try:
        yield
    finally:
        _current.reset(token)
