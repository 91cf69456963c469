"""boxwright selftest."""

import json

import pytest
from typer.testing import CliRunner

import boxwright as bw
from boxwright.cli.main import app
from boxwright.inference import color_convert
from boxwright.kernels.cuda import compiler
from boxwright.selftest import runner
from tests.support.gpu import REAL_GPU


def run_selftest(*arguments):
    result = CliRunner().invoke(app, ["selftest", "--json", *arguments], catch_exceptions=False)
    report = json.loads(result.stdout)
    assert result.exit_code == (not report["passed"])
    return report, {check["name"]: check for check in report["checks"]}


@pytest.fixture(autouse=True)
def restore_log_level(caplog):
    caplog.set_level("NOTSET", "boxwright")


def test_the_cpu_passes():
    report, checks = run_selftest("--device", "CPU")
    assert report["passed"] and report["versions"]["boxwright"] == bw.__version__
    assert {"yuyv, host memory", "fused nv12, host memory", "HOG, host memory"} <= set(checks)
    assert all(check["status"] == "pass" and check["ms_per_frame"] > 0 for check in checks.values())


def test_a_wrong_result_fails(monkeypatch):
    def write_flipped(frame, fusion, planes):
        color_convert.write_frame_planes(frame, fusion, [plane[::-1] for plane in planes])

    monkeypatch.setattr("boxwright.export.fuse.verify_fused_model", lambda *_: None)
    monkeypatch.setattr("boxwright.inference.pipelines.fused.write_frame_planes", write_flipped)
    report, checks = run_selftest("--device", "cpu")
    failed = {name for name, check in checks.items() if check["status"] == "fail"}
    assert not report["passed"] and failed == {name for name in checks if "fused" in name}


@pytest.mark.skipif(REAL_GPU, reason="there is a device")
@pytest.mark.parametrize("name", ["cuda", "tensorrt", "abacus"])
def test_a_requested_device_that_is_missing_fails(name):
    report, checks = run_selftest("--device", name)
    assert not report["passed"] and all(check["message"] for check in checks.values())


def test_a_kernel_that_does_not_compile_fails(monkeypatch):
    monkeypatch.setattr(runner, "assume_capability", lambda _: pytest.MonkeyPatch.context())
    monkeypatch.setattr(compiler, "compile_ptx", lambda name, _: {}[name])
    results = list(runner.compile_kernels(runner.parse_architecture("sm_120")))
    assert len(results) == 14 and {(r.device, r.status) for r in results} == {("sm_120", "fail")}
    assert "KeyError: 'letterbox'" in results[0].message
    with pytest.raises(bw.Error, match="sm_87"):
        runner.parse_architecture("orin")
