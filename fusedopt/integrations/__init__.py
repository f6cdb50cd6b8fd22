"""Integration with the rest of PyTorch: autograd, `torch.compile`, CUDA graphs and distributed wrappers."""
