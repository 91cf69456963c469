"""The reference for an input that is resized without padding."""

import cv2
import numpy as np


def stretch_image(pixels, size):
    """Returns the resized image, and the function that maps boxes back to `pixels`."""
    frame_size = pixels.shape[1::-1] * 2
    scales = np.divide(frame_size, size * 2)
    return cv2.resize(pixels, size), lambda boxes: (boxes * scales).clip(0, frame_size)
