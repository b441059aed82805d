"""Kernels that only an NVIDIA GPU runs."""
