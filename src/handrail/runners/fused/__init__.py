"""The families in `models/` on a CPU, with our own kernels.

`decoder` turns a model's description into a `program` of operations, over the `cache` and over weights that `packer`
lays out in one of the `formats`. The `kernels` that perform them are written in the language of `jit`, and `runner`
runs them once for each step. An `adapter` is no part of the program: each step says which rows it applies to.
"""
