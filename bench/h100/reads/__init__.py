"""The bytes that each of twinkv's own kernels moves, derived from its grid. XLA cannot see them.

A module here is named after a kernel, and has `bytes_moved(operands, results, load)`.
"""
