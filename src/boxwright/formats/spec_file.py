"""A saved Spec, which stands in for a model that the user runs."""

from boxwright.formats.base import ModelFormat

SPEC_FILE = ModelFormat("a Spec", lambda path: path.suffix.lower() == ".json")
