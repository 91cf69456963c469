"""The CUDA driver, the vendors' packages and the on-disk cache."""
