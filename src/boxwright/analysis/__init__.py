"""Infers a model's Spec from its graph structure and from probe runs."""
