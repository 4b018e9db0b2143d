"""Curved-sky CMB lensing reconstruction in PyTorch."""

__version__ = "0.1.0"
