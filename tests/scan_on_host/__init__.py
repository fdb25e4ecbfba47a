"""Runs `so.scan`'s generated code on the CPU, in place of the handler and its kernels."""

import contextlib
import ctypes
import functools
import pathlib
import subprocess
import tempfile
from unittest import mock

import jax
import numpy as np

from jax_seqops._core.ffi import Launcher
from jax_seqops._core.overrides import override

HERE = pathlib.Path(__file__).parent


@functools.cache
def compiled(source):
    text = f'#include "scan/kernels/cell.cuh"\n{source}\n#include "run.h"'
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{HERE}", f"-I{HERE.parents[1] / 'cpp'}"]
    with tempfile.NamedTemporaryFile(suffix=".so") as library:
        command = ["g++", *flags, "-fno-gnu-unique", "-xc++", "-", "-o", library.name]
        subprocess.run(command, input=text, text=True, check=True)
        return ctypes.CDLL(library.name)


def pointers(arrays):
    return (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))


def run(attributes, types, steps, *arrays):
    matrices, constants, state, *loads = (
        np.array(0 if x is None else x, np.float32, order="C") for x in arrays
    )
    stores = [np.full(like.shape, np.nan, np.float32) for like in types[1:]]
    rows, heads, chunks, _, units = state.shape
    compiled(attributes["source"]).run(
        *(rows, steps, heads, chunks, units, attributes["backward"], attributes["reverse"]),
        *map(ctypes.c_void_p, pointers([matrices, constants, state])),
        pointers(loads),
        pointers(stores),
    )
    return [x.astype(like.dtype) for x, like in zip([state, *stores], types, strict=True)]


def launch(self, handler, operands, results, attributes, in_place, workspace):
    state, clock, matrices, constants, *loads = operands
    results = [results[0], *(marked.item for marked in results[1:])]
    types = [jax.ShapeDtypeStruct((len(clock), *r.shape), r.dtype) for r in results]
    function = functools.partial(run, attributes, types, clock.shape[1])
    arrays = matrices.array, constants, state, *(marked.item for marked in loads)
    return jax.pure_callback(function, types, *arrays, vmap_method="sequential")


@contextlib.contextmanager
def on_host():
    with (
        mock.patch.object(Launcher, "__call__", launch),
        override(handlers_on_any_platform=True),
        jax.default_device(jax.devices("cpu")[0]),
    ):
        yield
