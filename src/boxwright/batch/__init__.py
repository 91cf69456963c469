"""Batch jobs over files: a journal to resume them, and Ray to distribute them."""
