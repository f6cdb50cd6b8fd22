"""The CPU kernel. It is LLVM IR that llvmlite compiles for the host processor, so it needs no C compiler."""
