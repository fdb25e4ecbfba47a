"""Writes a pass as the C++ struct that `cpp/scan/kernels/cell.cuh` describes.

The text holds only numbers and names from this package, and none from the user's program.
"""

import dataclasses
import functools
from collections.abc import Iterable

import numpy as np
from jax import lax

from jax_seqops._scan import elementwise, graph
from jax_seqops._scan.cell import Cell
from jax_seqops._scan.graph import Atom, Eqn, Unfusable
from jax_seqops._scan.program import TOTALS_AT_ONCE, Column, Exchange, Pass

# When a value is known. Phase 0 has the state too, and phase k what the k-th exchange brought.
_ALWAYS, _PREPARED = -2, -1
_TYPES = {"float32": "float", "int32": "int", "bool": "bool"}
_STORED_TYPES = {"bfloat16": "kBfloat16", "float16": "kFloat16", "float32": "kFloat32"}
_RESERVED = ("and", "or", "not", "xor")


@dataclasses.dataclass(frozen=True)
class Code:
    source: str
    products: int
    totals: int
    """How many of the exchanges are of each kind."""
    loads: int
    registers: int
    """About how many values a thread holds for each of its units."""


def _literal(atom: Atom) -> str:
    value = np.asarray(atom.val).astype(atom.aval.dtype)
    if value.dtype == np.bool_:
        return "true" if value else "false"
    if np.issubdtype(value.dtype, np.integer):
        return f"int({int(value)})"
    if not np.isfinite(value):
        return "NAN" if np.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
    return f"{float(np.float32(value))!r}f"


def _type(atom: Atom) -> str:
    # With x64 on, JAX's rules make Python's numbers 64 bits wide before they convert them.
    return _TYPES[str(atom.aval.dtype).replace("64", "32")]


def _expression(eqn: Eqn, operands: list[str]) -> str:
    name = "add" if eqn.primitive.name == "add_any" else eqn.primitive.name
    if name in graph.NO_EFFECT_ON_SCALARS or name in elementwise.IDENTITIES:
        return operands[0]
    if name == "convert_element_type":
        name = f"to_{_type(eqn.outvars[0])}"
    elif name == "one_minus_square":  # JAX's derivatives use this and the next two
        return f"F::mul(F::add(1.f, {operands[0]}), F::sub(1.f, {operands[0]}))"
    elif name == "polynomial":
        x, *coefficients = operands
        return functools.reduce(lambda a, c: f"F::add(F::mul({a}, {x}), {c})", coefficients[::-1])
    elif name == "bitcast_convert_type":
        return f"F::kept<{_type(eqn.outvars[0])}>(F::keep({operands[0]}))"
    elif name not in elementwise.FUNCTIONS:
        raise Unfusable(f"the step's derivative needs `{name}`, which has no kernel")
    elif name == "integer_pow":
        name += f"<{int(eqn.params['y'])}>"
    elif name == "round":
        to_even = eqn.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
        name += f"<{int(to_even)}>"
    return f"F::{'bitwise_' * (name in _RESERVED)}{name}({', '.join(operands)})"


class _Writer:
    def __init__(self, program: Pass, gates: int, backward: bool) -> None:
        self._program, self._gates, self._backward = program, gates, backward
        self._producers = {var: eqn for eqn in program.eqns for var in eqn.outvars}
        self._phase: dict[Atom, int] = {}
        self._places: dict[Atom, str] = {}
        self._names: dict[Atom, str] = {}
        self.lines: dict[int, list[str]] = {}
        self.crossing: dict[str, dict[Atom, int]] = {"prepared": {}, "kept": {}}
        self._in_scope: dict[int, set[Atom]] = {}

        read = set(graph.inputs_of(program.eqns, program.results))
        self.loads = [entry for entry in self._lanes(program.loads) if entry[0] in read]
        self._give("constants", enumerate(program.constants), _ALWAYS)
        self._give("loaded", enumerate(atom for atom, _ in self.loads), _PREPARED)
        self._give("state", enumerate(program.state), 0)
        self.rounds = self._schedule()

    @staticmethod
    def _lanes(columns: dict[str, Column]) -> list[tuple[Atom, str]]:
        """Each lane's value, and the first fields of its `Column`."""
        return [
            (
                atom,
                f"Type::{_STORED_TYPES[str(s.dtype)]}, {array}, {lane}, {s.lanes}, {+s.per_unit}",
            )
            for array, (s, atoms) in enumerate(columns.values())
            for lane, atom in enumerate(atoms)
        ]

    def _give(self, array: str, indexed: Iterable[tuple[int, Atom]], phase: int) -> None:
        for index, var in indexed:
            self._phase[var], self._places[var] = phase, f"r.{array}[{index}]"

    def _is_known(self, atoms: Iterable[Atom]) -> bool:
        return all(var in self._phase for var in graph.variables(atoms))

    def _phase_of(self, atoms: Iterable[Atom]) -> int:
        return max((self._phase[var] for var in graph.variables(atoms)), default=_ALWAYS)

    def _schedule(self) -> list[list[Exchange]]:
        """Every equation runs as early as it can. Totals that are ready together go together."""
        waiting, rounds = list(self._program.exchanges), list[list[Exchange]]()
        while True:
            for eqn in self._program.eqns:
                if not self._is_known(eqn.outvars) and self._is_known(eqn.invars):
                    self._phase[eqn.outvars[0]] = self._phase_of(eqn.invars)
            if not waiting:
                return rounds
            ready = [exchange for exchange in waiting if self._is_known(exchange.sent)]
            totals = [exchange for exchange in ready if exchange.first_gate is None]
            rounds.append(totals[:TOTALS_AT_ONCE] or ready[:1])
            waiting = [e for e in waiting if not any(e is taken for taken in rounds[-1])]
            first = 0 if self._backward else rounds[-1][0].first_gate or 0
            received = [var for exchange in rounds[-1] for var in exchange.received]
            self._give("received", enumerate(received, first), len(rounds))

    def _read(self, atom: Atom, phase: int) -> str:
        """Declares `atom` in that phase's code, if need be, and names it."""
        if graph.is_literal(atom):
            return _literal(atom)
        name = self._names.setdefault(atom, f"v{len(self._names)}")
        if atom in self._in_scope.setdefault(phase, set()):
            return name
        own, place = self._phase[atom], self._places.get(atom, "")
        if own in (phase, _ALWAYS) or place.startswith("r.state"):
            if not place:
                eqn = self._producers[atom]
                place = _expression(eqn, [self._read(operand, phase) for operand in eqn.invars])
        else:
            array = "prepared" if own == _PREPARED else "kept"
            is_new = atom not in self.crossing[array]
            slot = f"r.{array}[{self.crossing[array].setdefault(atom, len(self.crossing[array]))}]"
            if is_new:
                self._write(own, f"{slot} = F::keep({self._read(atom, own)});")
            place = f"F::kept<{_type(atom)}>({slot})"
        self._write(phase, f"const {_type(atom)} {name} = {place};")
        self._in_scope[phase].add(atom)
        return name

    def _write(self, phase: int, line: str) -> None:
        self.lines.setdefault(phase, []).append(line)

    def write(self) -> list[str]:
        """Fills `lines`, and returns the `Column` of each store."""
        program, last = self._program, len(self.rounds)
        for eqn in program.eqns:  # in order, which keeps the recursion shallow
            if self._phase[eqn.outvars[0]] != _ALWAYS:
                self._read(eqn.outvars[0], self._phase[eqn.outvars[0]])
        for phase, exchanges in enumerate(self.rounds):
            sent = [self._read(atom, phase) for exchange in exchanges for atom in exchange.sent]
            if self._backward and (first := exchanges[0].first_gate) is not None:
                sent = ["0.f"] * first + sent + ["0.f"] * (self._gates - first - len(sent))
            for index, value in enumerate(sent):
                self._write(phase, f"r.sent[{index}] = {value};")
        stores = []
        for index, (atom, fields) in enumerate(self._lanes(program.stores)):
            phase = max(self._phase_of([atom]), 0)
            self._write(phase, f"r.stored[{index}] = {self._read(atom, phase)};")
            stores.append(f"{fields}, {phase}")
        for index, value in enumerate([self._read(atom, last) for atom in program.new_state]):
            self._write(last, f"r.state[{index}] = {value};")
        return stores


def _table(result: str, name: str, entries: list[str]) -> str:
    listed = "".join(f"{{{entry}}}, " for entry in entries)
    return (
        f"static constexpr {result} {name}(int i) {{\n"
        f"constexpr {result} kAll[] = {{{listed}{{}}}};\nreturn kAll[i];\n}}"
    )


def code_for(cell: Cell, program: Pass, backward: bool) -> Code:
    writer = _Writer(program, cell.gates, backward)
    stores = writer.write()
    totals = [len(some) * (some[0].first_gate is None) for some in writer.rounds]
    counts = {
        "kStates": len(program.state),
        "kConstants": len(program.constants),
        "kLoads": len(writer.loads),
        "kPrepared": len(writer.crossing["prepared"]),
        "kKept": len(writer.crossing["kept"]),
        "kStores": len(stores),
        "kExchanges": len(writer.rounds),
        "kGates": max(cell.gates, 1),
    }
    lines = [
        "namespace seqops::scan {\nstruct Cell {",
        f"using F = Functions<{+cell.approximates}, {+backward}>;",
        *(f"static constexpr int {name} = {count};" for name, count in counts.items()),
        _table("Column", "load", [f"{fields}, 0" for _, fields in writer.loads]),
        _table("Column", "store", stores),
        _table("Exchange", "exchange", list(map(str, totals))),
        "template <int kPhase, class Registers>",
        "__device__ __forceinline__ static void run(Registers& r) {",
        *(
            line
            for phase, body in sorted(writer.lines.items())
            for line in (f"if constexpr (kPhase == {phase}) {{", *body, "}")
        ),
        "}\n};\n}\n",
    ]
    held = sum(counts[name] for name in ("kStates", "kConstants", "kLoads", "kPrepared", "kKept"))
    return Code(
        "\n".join(lines), totals.count(0), len(totals) - totals.count(0), len(writer.loads), held
    )
