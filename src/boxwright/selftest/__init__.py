"""Checks this installation on this machine's devices, with no input files."""
