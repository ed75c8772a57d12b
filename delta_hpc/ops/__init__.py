"""The fused operations: plain (PyG), cpu (Numba) and cuda (Triton)."""
