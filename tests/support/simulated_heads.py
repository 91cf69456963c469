"""A stand-in for a trained network: it locates a red rectangle, and encodes it on two grids."""

import numpy as np

INPUT_SIZE = (128, 96)
ANCHORS = {8: [(12, 18), (26, 20)], 16: [(34, 48), (70, 52)]}


def create_rectangle_images(count):
    rng, images = np.random.default_rng(1), []
    for _ in range(count):
        (width, height), (left, top) = rng.integers(30, 90, 2), rng.integers(20, 70, 2)
        images.append(np.zeros((180, 240, 3), np.uint8))
        images[-1][top : top + height, left : left + width, 0] = 255
    return images


def logit(value):
    return np.log(value / (1 - value))


def encode_box(coding, center, size, cell, stride, anchor):
    offset, ratio = center - (cell + 0.5) * stride, size / anchor
    if coding == "sigmoid_square":
        return logit(np.concatenate([offset / stride / 2 + 0.5, np.sqrt(ratio) / 2]))
    if coding == "sigmoid_exp":
        return np.concatenate([logit(offset / stride * 0.98 + 0.5), np.log(ratio)])
    if coding == "prior_exp":
        return np.concatenate([offset / anchor / 0.1, np.log(ratio) / 0.2])
    if coding == "other_variance":
        return np.concatenate([offset / anchor / 0.1, np.log(ratio) / 0.345])
    assert coding == "noise"
    return np.random.default_rng(int(center.sum() * size.prod())).normal(0, 2, 4)


def run_simulated_network(frame, coding, y_first=False):
    """Returns a box map and a one-class score map for each stride."""
    rows, columns = np.nonzero(frame.planes[0].to_numpy().reshape(96, 128, 3)[..., 0] > 180)
    feature_maps, radius = {}, 0.5 if coding == "sigmoid_exp" else 0.95
    for stride, anchors in ANCHORS.items():
        height, width = INPUT_SIZE[1] // stride, INPUT_SIZE[0] // stride
        boxes, logits = np.zeros((2, 4, height, width)), np.full((2, height, width), -9.0)
        if len(rows):
            low, high = np.array([[columns.min(), rows.min()], [columns.max() + 1, rows.max() + 1]])
            center, size = (low + high) / 2, high - low
            cells = np.stack(np.meshgrid(np.arange(width), np.arange(height)), 2).reshape(-1, 2)
            for cell in cells[(abs(center / stride - cells - 0.5) <= radius).all(1)]:
                for index, anchor in enumerate(anchors):
                    if abs(np.log2(size / anchor)).max() < 1.3:
                        values = encode_box(coding, center, size, cell, stride, anchor)
                        boxes[index, :, cell[1], cell[0]] = (
                            values[[1, 0, 3, 2]] if y_first else values
                        )
                        logits[index, cell[1], cell[0]] = 3
        feature_maps[f"boxes{stride}"] = boxes.reshape(1, 8, height, width)
        feature_maps[f"scores{stride}"] = logits[None]
    return feature_maps
