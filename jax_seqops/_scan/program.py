"""One pass of a cell: equations on scalars, with what they load, store and exchange."""

import dataclasses
from typing import Any, NamedTuple

from jax_seqops._scan import graph
from jax_seqops._scan.cell import Sequence
from jax_seqops._scan.graph import Atom, Eqn

TOTALS_AT_ONCE = 4


class Exchange(NamedTuple):
    sent: list[Atom]
    received: list[Atom]
    first_gate: int | None
    """Where its matrix starts among those of all products. `None` for a total."""


class Column(NamedTuple):
    """An array that a pass reads or writes, with a value for each lane."""

    sequence: Sequence
    atoms: list[Atom]


@dataclasses.dataclass(frozen=True)
class Pass:
    eqns: list[Eqn]
    state: list[Atom]
    new_state: list[Atom]
    constants: list[Atom]
    exchanges: list[Exchange]
    loads: dict[str, Column]
    stores: dict[str, Column]
    twins: dict[str, str]
    """Results that are not stored, as each equals one that is."""

    @property
    def results(self) -> list[Atom]:
        """All that a step keeps, stores or sends."""
        stored = [atom for column in self.stores.values() for atom in column.atoms]
        return [*self.new_state, *stored, *(atom for e in self.exchanges for atom in e.sent)]


def pruned(whole: Pass) -> Pass:
    """Without what neither the new state nor a store needs, and with nothing stored twice."""
    stores, twins, seen = {}, dict(whole.twins), dict[Any, str]()
    for name, column in whole.stores.items():
        key = column.sequence, *map(graph.identity, column.atoms)
        if seen.setdefault(key, name) == name:
            stores[name] = column
        else:
            twins[name] = seen[key]
    loaded = {atom for column in whole.loads.values() for atom in column.atoms}
    roots = [*whole.new_state, *(atom for column in stores.values() for atom in column.atoms)]
    exchanges: list[Exchange] = []
    while True:
        results = roots + [atom for exchange in exchanges for atom in exchange.sent]
        eqns = graph.needed_for(results, whole.eqns, loaded)
        read = set(graph.inputs_of(eqns, results))
        wanted = [e for e in whole.exchanges if not read.isdisjoint(e.received)]
        if len(wanted) == len(exchanges):
            break
        exchanges = wanted
    loads = {name: c for name, c in whole.loads.items() if not read.isdisjoint(c.atoms)}
    return dataclasses.replace(
        whole, eqns=eqns, exchanges=exchanges, loads=loads, stores=stores, twins=twins
    )
