"""Per-frame kernels for the CPU and for CUDA."""
