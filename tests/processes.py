"""Runs Python in a fresh process, in a folder where no checkout hides the package."""

import os
import pathlib
import subprocess
import sys

# For a process that spends its time on compiling small programs.
UNOPTIMISED = {"JAX_DISABLE_MOST_OPTIMIZATIONS": 1}


def run(*arguments, succeeds=True, input=None, **environment):
    """Returns its standard output, or if it must fail, its standard error."""
    done = subprocess.run(
        [sys.executable, *arguments],
        input=input,
        capture_output=True,
        text=True,
        cwd=pathlib.Path(__file__).parents[1] / "examples",
        env=os.environ | {name: str(value) for name, value in environment.items()},
        timeout=900,
    )
    assert (done.returncode == 0) == succeeds, done.stderr
    return done.stdout if succeeds else done.stderr
