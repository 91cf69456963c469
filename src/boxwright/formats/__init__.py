"""The model file formats, one file each."""
