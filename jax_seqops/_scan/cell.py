"""A step as one thread sees it: a function of a few floats, with exchanges between the units."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

type Floats = list[Any]


@dataclasses.dataclass(frozen=True)
class Sequence:
    """An array `[B, T, heads, lanes, H]`. Unless it is `per_unit`, 1 stands for H."""

    lanes: int
    dtype: np.dtype
    per_unit: bool = True


class Exchanges(Protocol):
    def product(self, index: int, operand: Any) -> Floats:
        """All units' `operand` times that matrix: a value for each of its gates."""

    def total(self, index: int, term: Any) -> Any:
        """The sum of all units' `term`."""


@dataclasses.dataclass(frozen=True, eq=False)
class Cell:
    step: Callable[[Floats, Floats, list[Floats], Exchanges], tuple[Floats, list[Floats]]]
    """From the state, the constants and the inputs to the new state and the outputs."""
    state: tuple[np.dtype, ...]
    """What each float of the state is rounded to where it is saved. It is held in float32."""
    constants: int
    inputs: tuple[Sequence, ...]
    outputs: tuple[Sequence, ...]
    products: tuple[Sequence, ...]
    """The result of each, with a lane for each gate."""
    totals: int
    dtype: np.dtype
    """Of the products' operands."""
    exact: bool
    """Whether the products need more than TF32."""

    @property
    def gates(self) -> int:
        return sum(product.lanes for product in self.products)

    @property
    def approximates(self) -> bool:
        """Whether rounding elsewhere hides the errors of the GPU's quick `exp` and `tanh`."""
        if self.products:
            return not self.exact
        sequences = [s for s in (*self.inputs, *self.outputs) if s.per_unit]
        return bool(self.outputs) and all(s.dtype.itemsize == 2 for s in sequences)
