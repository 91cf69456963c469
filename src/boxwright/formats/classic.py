"""OpenCV's cascades and HOG descriptors, and files of SVM coefficients."""

from boxwright.formats.base import ModelFormat

_SUFFIXES = (".xml", ".yml", ".yaml", ".txt", ".csv", ".npy")

CLASSIC = ModelFormat("a cascade or a HOG", lambda path: path.suffix.lower() in _SUFFIXES)
