"""Triton kernels for the `inductor` backend on a GPU. They use nothing newer than SM 8.0."""
