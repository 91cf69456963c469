"""OpenCV 4's CascadeClassifier and HOGDescriptor, with its names, defaults and return types.

Any other name is forwarded to cv2, so `import boxwright.opencv as cv2` ports a whole program.
"""

from __future__ import annotations

import logging
import re
import threading
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from boxwright.classic.cascade_file import Cascade
from boxwright.classic.cpu_scanner import HostScanner
from boxwright.classic.descriptors import compute_descriptors, score_windows
from boxwright.classic.grouping import WindowGroups
from boxwright.classic.hog_file import MAX_WINDOW_SIDE, Hog, serialize_hog, validate_coefficients
from boxwright.classic.pipeline import detect_windows
from boxwright.classic.reader import add_error_context, read_classic
from boxwright.classic.search import SearchOptions, create_search_options, validate_size_pair
from boxwright.core.errors import Error, import_optional
from boxwright.core.files import PathLike, atomic_write
from boxwright.core.frame import Frame
from boxwright.runtime.cpu import get_core_count

# OpenCV 4 ignores these flags too.
CASCADE_DO_CANNY_PRUNING, CASCADE_SCALE_IMAGE = 1, 2
CASCADE_FIND_BIGGEST_OBJECT, CASCADE_DO_ROUGH_SEARCH = 4, 8
HOGDescriptor_L2Hys = HOGDESCRIPTOR_L2HYS = 0
HOGDescriptor_DEFAULT_NLEVELS = HOGDESCRIPTOR_DEFAULT_NLEVELS = 64

_log = logging.getLogger("boxwright")
_local = threading.local()


def __getattr__(name: str) -> Any:
    if name.startswith("__") or not find_spec("cv2"):
        raise AttributeError(
            f"boxwright.opencv takes {name!r} from OpenCV, which is not installed. Install "
            "opencv-python, of any version."
        )
    return getattr(import_optional("cv2", "Install it again."), name)


def _get_scanner() -> HostScanner:
    if not hasattr(_local, "scanner"):
        _local.scanner = HostScanner(get_core_count())
    return _local.scanner


def _as_frame(image: Any) -> Frame:
    if isinstance(image, Frame):
        return image
    return Frame(image.get() if type(image).__name__ == "UMat" else image)


def _detect_windows(model: Cascade | Hog, options: SearchOptions, image: Any) -> WindowGroups:
    if isinstance(image, np.ndarray) and not image.size:  # For example, a crop outside the image.
        return WindowGroups(np.empty((0, 4)), np.empty(0), np.empty(0))
    return detect_windows(_get_scanner(), model, options, _as_frame(image))


def _to_opencv_array(values: Any, dtype: Any = np.int32) -> Any:
    """OpenCV returns an empty tuple in place of an empty array."""
    return np.array(values, dtype) if len(values) else ()


def _normalize_size(size: Any) -> Any:
    return None if size is None or (isinstance(size, tuple | list) and not size) else size


class CascadeClassifier:
    """As in OpenCV, a missing file leaves it empty. Detection then raises with the cause."""

    def __init__(self, filename: PathLike | None = None) -> None:
        self._cascade: Cascade | None = None
        self._load_error = "No cascade has been loaded. Call load(filename) first."
        if filename is not None:
            self.load(filename)

    def load(self, filename: PathLike) -> bool:
        self._cascade = None
        if not Path(filename).is_file():
            self._load_error = f"The cascade {filename} does not exist. Check its path."
            _log.warning(self._load_error)
            return False
        model = read_classic(Path(filename))
        if not isinstance(model, Cascade):
            raise Error(f"{filename} holds a HOG, and not a cascade. Use HOGDescriptor.")
        self._cascade = model
        return True

    @property
    def _loaded_cascade(self) -> Cascade:
        if self._cascade is None:
            raise Error(self._load_error)
        return self._cascade

    def empty(self) -> bool:
        return self._cascade is None

    def getFeatureType(self) -> int:
        return int(self._loaded_cascade.is_lbp)

    def getOriginalWindowSize(self) -> tuple[int, int]:
        return self._loaded_cascade.window

    def isOldFormatCascade(self) -> bool:
        """Always false: OpenCV 4 converts an old cascade as it loads it."""
        return False

    def _detect_groups(
        self, image: Any, scale_factor: float, min_neighbors: int, min_size: Any, max_size: Any
    ) -> WindowGroups:
        sizes = {"min_size": _normalize_size(min_size), "max_size": _normalize_size(max_size)}
        options = create_search_options(
            False, scale_factor=scale_factor, min_neighbors=max(min_neighbors, 0), **sizes
        )
        return _detect_windows(self._loaded_cascade, options, image)

    def detectMultiScale(
        self,
        image: Any,
        scaleFactor: float = 1.1,
        minNeighbors: int = 3,
        flags: int = 0,
        minSize: Any = None,
        maxSize: Any = None,
    ) -> Any:
        return _to_opencv_array(
            self._detect_groups(image, scaleFactor, minNeighbors, minSize, maxSize).boxes
        )

    def detectMultiScale2(
        self,
        image: Any,
        scaleFactor: float = 1.1,
        minNeighbors: int = 3,
        flags: int = 0,
        minSize: Any = None,
        maxSize: Any = None,
    ) -> tuple[Any, Any]:
        groups = self._detect_groups(image, scaleFactor, minNeighbors, minSize, maxSize)
        return _to_opencv_array(groups.boxes), _to_opencv_array(groups.member_counts)

    def detectMultiScale3(
        self,
        image: Any,
        scaleFactor: float = 1.1,
        minNeighbors: int = 3,
        flags: int = 0,
        minSize: Any = None,
        maxSize: Any = None,
        outputRejectLevels: bool = False,
    ) -> tuple[Any, Any, Any]:
        groups = self._detect_groups(image, scaleFactor, minNeighbors, minSize, maxSize)
        weights = groups.weights if outputRejectLevels else ()
        levels = [len(self._loaded_cascade.stages)] * len(weights)
        return (
            _to_opencv_array(groups.boxes),
            _to_opencv_array(levels),
            _to_opencv_array(weights, np.float64),
        )


def _create_hog_property(name: str) -> Any:
    return property(lambda self: getattr(self._hog, name))


class HOGDescriptor:
    """Accepts no arguments, a filename, or OpenCV's sizes and settings."""

    winSize, blockSize, cellSize = (
        _create_hog_property("window"),
        _create_hog_property("block"),
        _create_hog_property("cell"),
    )
    blockStride, nbins, winSigma = (
        _create_hog_property("block_stride"),
        _create_hog_property("bins"),
        _create_hog_property("sigma"),
    )
    L2HysThreshold, gammaCorrection = (
        _create_hog_property("clip_threshold"),
        _create_hog_property("gamma"),
    )
    nlevels, signedGradient = _create_hog_property("levels"), _create_hog_property("signed")
    derivAperture, histogramNormType = 1, HOGDescriptor_L2Hys

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._hog = Hog()
        if len(arguments) + len(keywords) == 1 and set(keywords) <= {"filename"}:
            self.load(*arguments, **keywords)
        elif arguments or keywords:
            self._configure(*arguments, **keywords)

    def _configure(
        self,
        _winSize: Any,
        _blockSize: Any,
        _blockStride: Any,
        _cellSize: Any,
        _nbins: int,
        _derivAperture: int = 1,
        _winSigma: float = -1,
        _histogramNormType: int = 0,
        _L2HysThreshold: float = 0.2,
        _gammaCorrection: bool = False,
        _nlevels: int = 64,
        _signedGradient: bool = False,
    ) -> None:
        sizes = (_winSize, _blockSize, _blockStride, _cellSize)
        window, block, stride, cell = (
            validate_size_pair("A size", size, MAX_WINDOW_SIDE) for size in sizes
        )
        settings = (float(_winSigma), float(_L2HysThreshold), bool(_gammaCorrection), _nlevels)
        self.derivAperture = _derivAperture
        with add_error_context("This HOGDescriptor"):
            self._hog = Hog(window, block, stride, cell, _nbins, *settings, bool(_signedGradient))

    def load(self, filename: PathLike, objname: str = "") -> bool:
        model = read_classic(Path(filename), name=objname)
        if not isinstance(model, Hog):
            raise Error(f"{filename} holds a cascade, and not a HOG. Use CascadeClassifier.")
        self._hog = model
        return True

    def save(self, filename: PathLike, objname: str = "") -> None:
        path = Path(filename)
        name = re.sub(r"^(?=[^a-zA-Z_])|[^\w-]", "_", objname or path.stem, flags=re.ASCII)
        with atomic_write(path) as temporary_path:
            temporary_path.write_text(serialize_hog(self._hog, name, path.suffix.lower() == ".xml"))

    @property
    def svmDetector(self) -> Any:
        return _to_opencv_array(self._hog.coefficients, np.float32)

    def setSVMDetector(self, svmdetector: Any) -> None:
        with add_error_context("This SVM"):
            self._hog = replace(self._hog, coefficients=validate_coefficients(svmdetector))

    def checkDetectorSize(self) -> bool:
        """Always true, since no other size is ever accepted."""
        return True

    def getDescriptorSize(self) -> int:
        return self._hog.length

    def getWinSigma(self) -> float:
        return self._hog.window_sigma

    @staticmethod
    def getDefaultPeopleDetector() -> np.ndarray:
        return _load_opencv_detector("getDefaultPeopleDetector")

    @staticmethod
    def getDaimlerPeopleDetector() -> np.ndarray:
        return _load_opencv_detector("getDaimlerPeopleDetector")

    def _create_single_scale_options(
        self, threshold: float, stride: Any, padding: Any
    ) -> SearchOptions:
        """Here OpenCV's default window stride is the cell size, not the block stride."""
        options = replace(_create_hog_options(threshold, stride, padding), scale_factor=None)
        return (
            options if all(options.window_stride) else replace(options, window_stride=self.cellSize)
        )

    def compute(
        self, img: Any, winStride: Any = None, padding: Any = None, locations: Any = None
    ) -> Any:
        options = self._create_single_scale_options(0, winStride, padding)
        descriptors = compute_descriptors(
            _get_scanner(), self._hog, options, _as_frame(img), locations
        )
        return _to_opencv_array(descriptors.ravel(), np.float32)

    def detect(
        self,
        img: Any,
        hitThreshold: float = 0,
        winStride: Any = None,
        padding: Any = None,
        searchLocations: Any = None,
    ) -> tuple[Any, Any]:
        if not len(self._hog.coefficients):
            return (), ()
        options = self._create_single_scale_options(hitThreshold, winStride, padding)
        corners, scores = score_windows(
            _get_scanner(), self._hog, options, _as_frame(img), searchLocations
        )
        return _to_opencv_array(corners), _to_opencv_array(scores, np.float64)

    def detectMultiScale(
        self,
        img: Any,
        hitThreshold: float = 0,
        winStride: Any = None,
        padding: Any = None,
        scale: float = 1.05,
        groupThreshold: float = 2.0,
        useMeanshiftGrouping: bool = False,
        finalThreshold: float | None = None,
    ) -> tuple[Any, Any]:
        """`finalThreshold` is what OpenCV called `groupThreshold` before 4.5."""
        if not len(self._hog.coefficients):
            return (), ()
        options = _create_hog_options(
            hitThreshold,
            winStride,
            padding,
            scale_factor=scale if scale > 1 else None,
            min_neighbors=max(groupThreshold if finalThreshold is None else finalThreshold, 0),
            grouping="meanshift" if useMeanshiftGrouping else None,
        )
        groups = _detect_windows(
            self._hog, options if scale > 1 else replace(options, scale_factor=None), img
        )
        return _to_opencv_array(groups.boxes), _to_opencv_array(groups.weights, np.float64)


def _create_hog_options(
    threshold: float, stride: Any, padding: Any, **overrides: Any
) -> SearchOptions:
    sizes = {"window_stride": _normalize_size(stride), "padding": _normalize_size(padding)}
    return create_search_options(True, hit_threshold=threshold, **sizes, **overrides)


def _load_opencv_detector(getter: str) -> np.ndarray:
    """Return an installed OpenCV's people detector. Boxwright ships no trained weights."""
    cv2 = import_optional("cv2", "Install it again.") if find_spec("cv2") else None
    if not hasattr(cv2, "HOGDescriptor"):
        raise Error(
            "The people detectors are OpenCV's, and no installed OpenCV has them. Install "
            f"opencv-contrib-python, or save HOGDescriptor.{getter}() from any OpenCV 4 with "
            "numpy.save, and pass that array to setSVMDetector."
        )
    return getattr(cv2.HOGDescriptor, getter)()  # type: ignore[union-attr]


HOGDescriptor_getDefaultPeopleDetector = HOGDescriptor.getDefaultPeopleDetector
HOGDescriptor_getDaimlerPeopleDetector = HOGDescriptor.getDaimlerPeopleDetector
