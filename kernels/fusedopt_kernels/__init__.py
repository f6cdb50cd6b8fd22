"""The kernels of fusedopt: `gpu` in Triton and `cpu` in LLVM IR.

Both execute a `Program` (see `ir`) over a table of tensor addresses (see `table`). This package imports neither
`fusedopt` nor `torch`.
"""
