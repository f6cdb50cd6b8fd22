"""Compilation of element-wise PyTorch code to a `Program`: tracing, analysis, scheduling and interpretation."""
