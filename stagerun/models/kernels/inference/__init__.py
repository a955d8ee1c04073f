"""Kernels for inference alone: C for CPUs, and Triton for GPUs. Each has a plain torch path beside it."""
