"""Batched conjugate gradients and L-BFGS, on plain tensors."""
