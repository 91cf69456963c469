"""Checks and times the CUDA path on a real GPU, beside PyTorch, torchvision and Ultralytics.

    python benchmarks/gpu.py yolov8n.onnx photo.jpg --video 1080p.mp4 --classic haar.xml hog.xml

Needs the tensorrt and test extras, PyTorch, onnx2torch and Ultralytics.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnx2torch
import torch
import torchvision
from gpu_tensorrt import time_tensorrt
from PIL import Image
from timing import assert_same_detections, describe_processor, print_timings, time_interleaved
from torch.nn import functional

import boxwright as bw

FRAME = (1920, 1080)
SUITES = ["backends", "classic", "contracts", "inference", "kernels", "media/test_nvdec.py"]
INVERSE_TRANSFORM = (0, 140, 0, 140), 3  # The padding and zoom of 1080p in 640x640.


def run_checks() -> int:
    tests = Path(__file__).parents[1] / "tests"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "--tb=short",
        "-k",
        "(cuda or tensorrt or nvdec) and not cubins",
    ]
    environment = {**os.environ, "BOXWRIGHT_TEST_GPU": "1"}
    return subprocess.run(
        [*command, *(tests / name for name in SUITES)], env=environment
    ).returncode


def convert_to_module(path: Path) -> torch.nn.Module:
    """onnx2torch stops at opset 17. YOLOv8 uses nothing that came later."""
    model = onnx.load(path)
    for opset in model.opset_import:
        opset.version = min(opset.version, 17)
    return onnx2torch.convert(model).eval()


def letterbox_with_torch(bgr: torch.Tensor) -> torch.Tensor:
    small = functional.interpolate(bgr.permute(2, 0, 1)[None].float(), (360, 640), mode="bilinear")
    return functional.pad(small.flip(1), (0, 0, 140, 140), value=114.0).div_(255)


def postprocess_with_torch(
    output: torch.Tensor, conf: float, padding: torch.Tensor, limits: torch.Tensor
) -> np.ndarray:
    scores, classes = output[0, 4:].max(0)
    (cells,) = torch.nonzero(scores > conf, as_tuple=True)
    coded, scores, classes = output[0, :4, cells].T, scores[cells], classes[cells]
    half = coded[:, 2:] / 2
    boxes = torch.cat([coded[:, :2] - half, coded[:, :2] + half], 1)
    kept = torchvision.ops.nms(boxes + classes[:, None] * 2048, scores, 0.45)[:300]
    boxes = ((boxes - padding) * INVERSE_TRANSFORM[1]).clamp_(min=0).minimum(limits)
    return torch.cat([boxes, scores[:, None], classes[:, None]], 1)[kept].cpu().numpy()


def print_device_activity(work) -> None:
    """Prints each kernel and copy of one call, as the driver's profiler saw it."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
    with tempfile.TemporaryDirectory() as directory:
        profile.export_chrome_trace(f"{directory}/trace.json")
        events = json.loads(Path(directory, "trace.json").read_text())["traceEvents"]
    for event in events:
        if event.get("cat") in ("kernel", "gpu_memcpy"):
            size = event["args"].get("bytes")
            print(
                f"    {event['name'][:50]}: {event['dur']:.1f} us" + f", {size} bytes" * bool(size)
            )


def time_stages(model: Path, module: torch.nn.Module, bgr: torch.Tensor, conf: float) -> None:
    decoder, tensor = bw.Decoder(model, conf=conf), torch.empty(1, 3, 640, 640, device="cuda")
    decoder.prepare(bgr, out=tensor)
    assert (tensor - letterbox_with_torch(bgr)).abs().max() < 1.01 / 255
    output = module(tensor).contiguous()
    padding, limits = torch.tensor(INVERSE_TRANSFORM[0]).cuda(), torch.tensor(FRAME * 2).cuda()
    detections, on_host = decoder(output, FRAME), decoder(output.cpu().numpy(), FRAME)
    assert_same_detections(
        detections, postprocess_with_torch(output, conf, padding, limits), conf=conf
    )
    assert np.array_equal(detections.class_ids, on_host.class_ids)
    assert np.allclose(detections.xyxy, on_host.xyxy, atol=1e-3)

    def ours(frame=bgr):
        decoder.prepare(frame, out=tensor)
        return decoder(output, FRAME)

    def theirs():
        letterbox_with_torch(bgr)
        return postprocess_with_torch(output, conf, padding, limits)

    title = f"letterbox + decode + NMS at {conf}, {len(detections)} boxes"
    print_timings(
        title, time_interleaved({"boxwright": ours, "PyTorch + torchvision": theirs}, 40, 25)
    )
    print_device_activity(ours)
    if conf < 0.25:
        return
    nv12 = bw.Frame(torch.zeros(1620, 1920, dtype=torch.uint8, device="cuda"), "nv12")
    host = bgr.cpu().numpy()
    print_timings(
        "  from an NV12 Frame", time_interleaved({"boxwright": lambda: ours(nv12)}, 20, 25)
    )
    print_timings(
        "  from a host frame", time_interleaved({"boxwright": lambda: ours(host)}, 20, 25)
    )
    tensors, outputs = tensor.repeat(16, 1, 1, 1), output.repeat(16, 1, 1)

    def batch():
        decoder.prepare([bgr] * 16, out=tensors)
        return decoder(outputs, FRAME)

    print_timings(
        "  a frame, in a batch of 16", {"boxwright": time_interleaved({"": batch}, 20, 10)[""] / 16}
    )


def time_detector(model: Path, module: torch.nn.Module, bgr: torch.Tensor) -> None:
    detector = bw.load(model, engine=module)
    padding, limits = torch.tensor(INVERSE_TRANSFORM[0]).cuda(), torch.tensor(FRAME * 2).cuda()

    def theirs():
        return postprocess_with_torch(module(letterbox_with_torch(bgr)), 0.25, padding, limits)

    assert_same_detections(detector(bgr), theirs())
    contenders = {"boxwright": lambda: detector(bgr), "PyTorch + torchvision": theirs}
    print_timings(
        "detector(frame), with the network in eager PyTorch", time_interleaved(contenders)
    )
    with ThreadPoolExecutor(4) as pool:
        for detections in pool.map(detector, [bgr.cpu().numpy()] * 16):
            assert_same_detections(detections, theirs())


def time_classic(model: Path, image: Path) -> None:
    host = np.asarray(Image.open(image).convert("RGB").resize((1280, 720)))[..., ::-1].copy()
    raw, on_cpu = (bw.load(model, device=name, min_neighbors=0)(host) for name in ("cuda", "cpu"))
    assert sorted(raw.xyxy.tolist()) == sorted(on_cpu.xyxy.tolist()), "the windows differ"
    detector, on_cpu = bw.load(model, device="cuda", min_size=32), bw.load(model, min_size=32)
    bgr = torch.from_numpy(host).cuda()
    contenders = {"boxwright": lambda: detector(bgr), "our CPU path": lambda: on_cpu(host)}
    print_timings(f"{model.name} at 720p, {len(raw)} windows", time_interleaved(contenders))
    print_timings("  from a host frame", time_interleaved({"boxwright": lambda: detector(host)}))
    print_device_activity(lambda: detector(bgr))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="YOLOv8n, exported at 640x640")
    parser.add_argument("image", type=Path)
    parser.add_argument("--no-checks", action="store_true", help="skip the conformance suite")
    parser.add_argument("--classic", type=Path, nargs="*", default=[], help="cascades and HOGs")
    parser.add_argument("--video", type=Path, help="a 1080p H.264 file")
    parser.add_argument("--rounds", type=int, default=3, help="of the video benchmark")
    parser.add_argument("--only", choices=["kernels", "tensorrt"])
    options, started = parser.parse_args(), time.perf_counter()
    print(
        f"{torch.cuda.get_device_name()}; {describe_processor()}; PyTorch {torch.__version__}",
        flush=True,
    )
    failed = not options.no_checks and run_checks()

    rgb = np.asarray(Image.open(options.image).convert("RGB").resize(FRAME))
    bgr = torch.from_numpy(rgb[..., ::-1].copy()).cuda()
    if options.only != "tensorrt":
        module = convert_to_module(options.model).cuda()
        with torch.no_grad():
            for conf in (0.25, 0.001):
                time_stages(options.model, module, bgr, conf)
            time_detector(options.model, module, bgr)
    for model in options.classic:
        time_classic(model, options.image)
    if options.only != "kernels":
        time_tensorrt(options.model, bgr.cpu().numpy(), options.video, options.rounds)
    print(f"All of it took {time.perf_counter() - started:.0f} s.")
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
