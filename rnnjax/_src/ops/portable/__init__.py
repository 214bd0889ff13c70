"""The kernels that scan a cell's step in plain JAX, and so run on any device."""
