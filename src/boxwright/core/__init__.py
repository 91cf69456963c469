"""Data types and arithmetic that every layer shares. No module here imports a runtime."""
