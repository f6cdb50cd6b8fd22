"""The built-in optimizers, written with the same `fusedopt.Optimizer` interface as a user's own."""
