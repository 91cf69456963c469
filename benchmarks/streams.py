"""Times whole videos, decoding included, beside Ultralytics and a typical OpenCV capture loop.

    python benchmarks/streams.py MODELS VIDEO [--only peers,sizes,overlap,sources,memory]

MODELS is the directory that cpu.py takes. VIDEO is re-encoded as H.264 at each size.
"""

from __future__ import annotations

import collections
import functools
import itertools
import threading
import time
from pathlib import Path

from cpu import postprocess_yolox
from peers import (
    FRAME_SIZE,
    MODEL_NAMES,
    PEER_OPTIONS,
    RECTANGULAR_SIZE,
    Workspace,
    load_peer_model,
    run_benchmarks,
)
from timing import assert_same_detections, time_interleaved

# isort: split
import av
import cv2
import numpy as np
import onnxruntime

import boxwright as bw
from boxwright import demo

FRAME_COUNT = 100
SIZES = {"portrait": (1080, 1920), "square": (1080, 1080), "480p": (854, 480), "4K": (3840, 2160)}


def encode_clip(workspace: Workspace, size: tuple[int, int]) -> str:
    """Encode every fourth frame of the source at `size`, to cover more varied content."""
    path = workspace.temp_directory / f"{size[0]}x{size[1]}.mp4"
    if not path.exists():
        with av.open(workspace.source) as source, av.open(path, "w") as target:
            stream = target.add_stream("libx264", 30, options={"preset": "veryfast"})
            stream.codec_context.width, stream.codec_context.height = size
            for frame in itertools.islice(source.decode(video=0), 0, 4 * FRAME_COUNT, 4):
                planes = frame.reformat(*size).to_ndarray()
                target.mux(stream.encode(av.VideoFrame.from_ndarray(planes, format="yuv420p")))
            target.mux(stream.encode())
    return str(path)


def run_stream(detector: bw.Detector, sources) -> list[bw.Detections]:
    return [result.detections for result in bw.stream(detector, sources)]


def run_ultralytics(model, video: str) -> list[np.ndarray]:
    return [result.boxes.data.numpy() for result in model(video, stream=True, **PEER_OPTIONS)]


def run_yolox_loop(session, video: str) -> list[np.ndarray]:
    cells = np.array(
        [(x, y, s) for s in (8, 16, 32) for y, x in np.ndindex(416 // s, 416 // s)], "f4"
    )
    capture, detections = cv2.VideoCapture(video), []
    while (frame := capture.read()[1]) is not None:
        letterboxed = np.full((416, 416, 3), 114, np.uint8)
        letterboxed[:234] = cv2.resize(frame, (416, 234))
        tensor = np.ascontiguousarray(letterboxed.transpose(2, 0, 1), np.float32)[None]
        rows = session.run(None, {"images": tensor})[0][0]
        detections.append(postprocess_yolox(rows, cells[:, :2], cells[:, 2:], 0.25))
    return detections


def assert_same_video_detections(actual: list[bw.Detections], expected: list[np.ndarray]) -> None:
    """OpenCV's YUV conversion is less precise, so 20% of the frames may differ."""
    assert len(actual) == len(expected) == FRAME_COUNT
    pairs, match_count = [pair for pair in zip(actual, expected, strict=True) if len(pair[0])], 0
    for detections, rows in pairs:
        try:
            assert_same_detections(detections, rows, 0.1, pixel_tolerance=40)
            match_count += 1
        except AssertionError:
            continue
    assert pairs and match_count >= 0.8 * len(pairs), (match_count, len(pairs))


def print_frame_rates(title: str, functions: dict) -> None:
    times = time_interleaved(functions, 7, 1)
    own_seconds = times.pop("boxwright")
    peers = ", ".join(
        f"{value / own_seconds:.2f}x {name} ({FRAME_COUNT / value:.1f})"
        for name, value in times.items()
    )
    print(f"{title}: {FRAME_COUNT / own_seconds:.1f} frames a second, {peers}", flush=True)


def time_peers(workspace: Workspace) -> None:
    video = encode_clip(workspace, FRAME_SIZE)
    for name in MODEL_NAMES:
        path = workspace.find_model(name)
        functions = {"boxwright": functools.partial(run_stream, bw.load(path), video)}
        for title, export, shape in (
            ("640x640", path, "model"),
            ("384x640", workspace.export_peer_model(name, RECTANGULAR_SIZE), "frame"),
        ):
            model = load_peer_model(
                workspace.create_peer_files(export)["OpenVINO"], workspace.frame, float32=True
            )
            functions[title] = functools.partial(run_ultralytics, model, video)
            assert_same_video_detections(
                run_stream(bw.load(path, shape=shape), video), functions[title]()
            )
        print_frame_rates(name, functions)
    path = workspace.find_model("yolox_nano")
    yolox_loop = functools.partial(run_yolox_loop, onnxruntime.InferenceSession(path), video)
    assert_same_video_detections(run_stream(bw.load(path, shape="model"), video), yolox_loop())
    print_frame_rates(
        "yolox_nano",
        {
            "boxwright": functools.partial(run_stream, bw.load(path), video),
            "OpenCV loop": yolox_loop,
        },
    )


def time_sizes(workspace: Workspace) -> None:
    path = workspace.find_model(MODEL_NAMES[0])
    model = load_peer_model(
        workspace.create_peer_files(path)["OpenVINO"], workspace.frame, float32=True
    )
    for title, size in SIZES.items():
        video = encode_clip(workspace, size)
        functions = {"boxwright": functools.partial(run_stream, bw.load(path), video)}
        print_frame_rates(
            f"{MODEL_NAMES[0]}, {title}",
            {**functions, "640x640": functools.partial(run_ultralytics, model, video)},
        )


def create_fake_accelerator(seconds: float) -> bw.Detector:
    """Return a detector whose engine runs one frame at a time, and uses no CPU."""
    output, lock = np.zeros((1, 3549, 14), np.float32), threading.Lock()

    def infer(_):
        with lock:
            time.sleep(seconds)
        return output

    return bw.load(demo.MODEL, engine=infer)


def time_overlap(workspace: Workspace) -> None:
    detector, video = create_fake_accelerator(0.010), encode_clip(workspace, FRAME_SIZE)
    times = time_interleaved(
        {
            "stream": lambda: run_stream(detector, video),
            "alone": lambda: [time.sleep(0.010) for _ in range(FRAME_COUNT)],
        },
        5,
        1,
    )
    print(f"With a 10 ms accelerator: {times['alone'] / times['stream']:.1%} of its rate alone")


def time_sources(workspace: Workspace) -> None:
    detector = bw.load(workspace.find_model(MODEL_NAMES[0]))
    video = encode_clip(workspace, FRAME_SIZE)
    copies = [workspace.temp_directory / f"copy_{index}.mp4" for index in range(8)]
    for copy in copies:
        copy.write_bytes(Path(video).read_bytes())
    times = time_interleaved(
        {"one": lambda: run_stream(detector, video), "eight": lambda: run_stream(detector, copies)},
        2,
        1,
    )
    midpoint_counts = collections.Counter(
        result.source for result in itertools.islice(bw.stream(detector, copies), 4 * FRAME_COUNT)
    )
    print(
        f"Eight sources: {8 * times['one'] / times['eight']:.0%} of one's rate; "
        f"by halfway each has {sorted(midpoint_counts.values())}"
    )


def time_memory(workspace: Workspace) -> None:
    def get_resident_megabytes() -> float:
        return int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) / 1024

    results = bw.stream(
        bw.load(demo.MODEL), [encode_clip(workspace, SIZES["480p"])] * (20_000 // FRAME_COUNT)
    )
    sizes = [
        f"{get_resident_megabytes():.0f}" for index, _ in enumerate(results, 1) if index % 4000 == 0
    ]
    print(f"Megabytes at each 4,000 of 20,000 frames: {', '.join(sizes)}")


if __name__ == "__main__":
    benchmarks = (time_peers, time_sizes, time_overlap, time_sources, time_memory)
    run_benchmarks(
        {benchmark.__name__.removeprefix("time_"): benchmark for benchmark in benchmarks}, __doc__
    )
