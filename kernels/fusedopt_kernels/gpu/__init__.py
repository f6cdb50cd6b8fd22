"""The Triton kernels. Each is a fixed driver that unrolls a program at compile time."""
