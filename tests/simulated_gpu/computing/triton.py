"""Runs a Python function in place of a Triton kernel."""

import functools
import sys

from triton.runtime.jit import JITFunction

from .launches import describe, launch


def install(stand_ins):
    """A stand-in gets the grid's first dimension, and the kernel's arguments by name."""
    compile_and_run = JITFunction.run

    def run(kernel, *args, grid, warmup, **kwargs):
        name = kernel.fn.__name__
        if name not in stand_ins:
            _report(name)
            return compile_and_run(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        arguments = {key: describe(value, is_written=True) for key, value in given.items()}
        launch(lambda on_host: stand_ins[name](grid[0], **on_host), arguments)
        return None

    JITFunction.run = run


@functools.cache
def _report(name):
    print(f"simulated GPU: {name}: this Triton kernel computes nothing", file=sys.stderr)
