"""Labeled datasets, and a detector's accuracy on them."""
