"""Keeps built packages for `runtime.serve key=value`, and compiled kernels for any later build."""
