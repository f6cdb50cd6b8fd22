"""Optimizer state: its storage formats, its allocation, and checkpoints."""
