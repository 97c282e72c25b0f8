"""Kernels for heads above 256: the forward pass, and the loads and matmuls of the backward pass in two."""
