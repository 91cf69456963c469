"""Loads, inspects and edits model graphs. Nothing here runs inference."""
