"""The runner that serves the families in `models/` on a CPU, with Handrail's own kernels.

`decoder` turns a `ModelConfig` into a `program`, which is a list of operations. They work on the `cache`, and on
weights that `packer` lays out in one of the `formats`. The `kernels` that perform them are written in `language` and
compiled by `jit`, and `runner` runs the program once for each step. An `adapter` is no part of the program: each step
says which rows it applies to.
"""
