"""Image and video decoding, encoding and drawing."""
