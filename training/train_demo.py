"""Trains the demo detector on drawn marks, and writes it with a sample image and its boxes.

    python training/train_demo.py src/boxwright/demo

Needs torch, torchvision, onnx and Pillow. The export follows YOLOX's conventions: BGR from 0 to
255, placed top left, and rows of grid offsets, log sizes, objectness and class scores.
"""

from __future__ import annotations

import argparse
import json
from multiprocessing import Pool
from pathlib import Path

import numpy as np
import onnx
import torch
from marks import CLASSES, draw_image
from torch import nn
from torch.nn import functional
from torchvision.ops import generalized_box_iou_loss

INPUT_SIDE = 416
STRIDES = (8, 16, 32)
MAX_MARKS = 12


def build_block(
    in_channels: int, out_channels: int, kernel: int = 3, stride: int = 1
) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.SiLU())


class Head(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.box_features, self.class_features = (build_block(width, 24), build_block(width, 24))
        self.box, self.objectness = nn.Conv2d(24, 4, 1), nn.Conv2d(24, 1, 1)
        self.classes = nn.Conv2d(24, len(CLASSES), 1)
        nn.init.constant_(self.objectness.bias, -4.6)
        nn.init.constant_(self.classes.bias, -2.2)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        shared = self.box_features(features)
        scores = [self.objectness(shared), self.classes(self.class_features(features))]
        if not self.training:
            scores = [score.sigmoid() for score in scores]
        return torch.cat([self.box(shared), *scores], 1).flatten(2)


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        first = [
            build_block(3, 12, 3, 2),
            build_block(12, 24, 3, 2),
            build_block(24, 32, 3, 2),
            build_block(32, 32),
        ]
        self.stages = nn.ModuleList(
            [
                nn.Sequential(*first),
                nn.Sequential(build_block(32, 48, 3, 2), build_block(48, 48)),
                nn.Sequential(build_block(48, 48, 3, 2), build_block(48, 48)),
            ]
        )
        self.merge_middle, self.merge_fine = (build_block(96, 48, 1), build_block(80, 32, 1))
        self.heads = nn.ModuleList([Head(32), Head(48), Head(48)])

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        fine = self.stages[0](images)
        middle = self.stages[1](fine)
        coarse = self.stages[2](middle)
        middle = self.merge_middle(torch.cat([middle, functional.interpolate(coarse, None, 2)], 1))
        fine = self.merge_fine(torch.cat([fine, functional.interpolate(middle, None, 2)], 1))
        levels = zip(self.heads, (fine, middle, coarse), strict=True)
        return torch.cat([head(features) for head, features in levels], 2).transpose(1, 2)


def create_training_example(seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    width, height = rng.permutation([INPUT_SIDE, rng.integers(200, INPUT_SIDE + 1)])
    class_ids = rng.integers(len(CLASSES), size=rng.integers(MAX_MARKS + 1))
    image, boxes = draw_image(int(width), int(height), list(class_ids), rng)
    tensor = np.full((3, INPUT_SIDE, INPUT_SIDE), 114, np.uint8)
    tensor[:, :height, :width] = np.asarray(image).transpose(2, 0, 1)[::-1]
    return tensor, np.pad(boxes, ((0, MAX_MARKS - len(boxes)), (0, 0)))


def create_grid_cells(device: str) -> torch.Tensor:
    """Rows of (column, row, stride), in the order of the network's output."""
    cells = [
        (x, y, stride)
        for stride in STRIDES
        for y in range(INPUT_SIDE // stride)
        for x in range(INPUT_SIDE // stride)
    ]
    return torch.tensor(cells, dtype=torch.float32, device=device)


def compute_loss(
    predictions: torch.Tensor, targets: torch.Tensor, cells: torch.Tensor
) -> torch.Tensor:
    """Each target is assigned to the cells around its center, on the level for its size."""
    stride = cells[:, 2:]
    longest_side = (targets[..., 2:4] - targets[..., :2]).amax(-1)
    target_stride = torch.where(longest_side < 48, 8, torch.where(longest_side < 96, 16, 32)) * (
        longest_side > 0
    )
    target_centers = (targets[..., :2] + targets[..., 2:4]) / 2
    distance = (target_centers[:, None] / stride[:, None] - cells[:, None, :2] - 0.5).abs().amax(-1)
    distance, nearest = torch.where(target_stride[:, None] == stride, distance, 9).min(-1)
    is_positive = distance < 1
    matched_targets = targets.gather(1, nearest[..., None].expand(-1, -1, 5))[is_positive]
    center = ((predictions[..., :2] + cells[:, :2]) * stride)[is_positive]
    half_size = (predictions[..., 2:4].clamp(max=5).exp() * stride / 2)[is_positive]
    boxes = torch.cat([center - half_size, center + half_size], 1)
    one_hot = functional.one_hot(matched_targets[:, 4].long(), len(CLASSES)).float()
    cross_entropy = functional.binary_cross_entropy_with_logits
    total = 5 * generalized_box_iou_loss(boxes, matched_targets[:, :4], "sum")
    total += cross_entropy(predictions[..., 4], is_positive.float(), reduction="sum")
    total += cross_entropy(predictions[..., 5:][is_positive], one_hot, reduction="sum")
    return total / max(len(matched_targets), 1)


def train_network(step_count: int, image_count: int) -> Network:
    with Pool() as pool:
        examples = pool.map(create_training_example, range(1, image_count + 1), 64)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    images, targets = (
        torch.from_numpy(np.stack(arrays)).to(device) for arrays in zip(*examples, strict=True)
    )
    network, cells = Network().to(device), create_grid_cells(device)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.02)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=step_count)
    for step in range(step_count):
        batch = torch.randint(image_count, (32,), device=device)
        loss = compute_loss(network(images[batch].float()), targets[batch], cells)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        if step % 500 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    return network.cpu().eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--images", type=int, default=6000)
    options = parser.parse_args()

    path = options.directory / "marks.onnx"
    network, example = (
        train_network(options.steps, options.images),
        torch.zeros(1, 3, INPUT_SIDE, INPUT_SIDE),
    )
    names = {"input_names": ["images"], "output_names": ["output"]}
    torch.onnx.export(network, (example,), path, opset_version=13, dynamo=False, **names)
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {"names": json.dumps(CLASSES)})
    onnx.save(model, path)

    # Seed 0 is kept out of training.
    class_ids = list(range(len(CLASSES)))
    image, boxes = draw_image(960, 540, class_ids, np.random.default_rng(0), scale=2.0)
    image.save(options.directory / "plate.jpg", quality=88)
    annotations = [{"box": row[:4].tolist(), "label": CLASSES[int(row[4])]} for row in boxes]
    (options.directory / "plate.json").write_text(json.dumps(annotations) + "\n")


if __name__ == "__main__":
    main()
