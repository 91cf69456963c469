"""Runs a detector over frame sources, with decoding and detection overlapped."""
