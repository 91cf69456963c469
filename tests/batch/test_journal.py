"""--resume continues an interrupted job, and only the same job."""

import os
import shutil
import signal
from pathlib import Path

import pytest

import boxwright as bw
from boxwright import demo
from tests.support.batch_jobs import (
    LINUX_ONLY,
    OUTPUT_NAMES,
    interrupt_job,
    read_files,
    run_job,
    start_job,
    wait_for_journal,
)

pytestmark = LINUX_ONLY


@pytest.mark.parametrize("output_name", OUTPUT_NAMES)
def test_a_killed_job_resumes_to_the_same_files(archive, get_expected_files, output_name, capsys):
    interrupt_job(signal.SIGKILL, archive, "--out", output_name, "--every", 2)
    (journal,) = Path().rglob(".*.journal")
    os.truncate(journal, journal.stat().st_size - 7)  # Simulates a kill during a write.
    if Path(output_name).is_dir():
        Path(output_name, ".boxwright.draft").touch()
    assert run_job(archive, "--out", output_name, "--every", 2, "--resume") == 1
    captured = capsys.readouterr()
    assert "Resuming after" in captured.out and "a1.jpg" in captured.err
    assert read_files() == get_expected_files(output_name, "--every", 2)


def test_sigint_preserves_an_earlier_output_and_the_job_resumes(archive, get_expected_files):
    Path("results.jsonl").write_text("good")
    output = interrupt_job(signal.SIGINT, archive, "--out", "results.jsonl")
    assert "--resume" in output and Path("results.jsonl").read_text() == "good"
    with Path(".results.jsonl.journal").open("ab") as journal:
        journal.write(bytes(100))  # A power failure can leave trailing zeros.
    run_job(archive, "--out", "results.jsonl", "--resume")
    assert read_files() == get_expected_files("results.jsonl")


def test_only_the_same_job_resumes(archive, tmp_path):
    sources, labels = shutil.copytree(archive, tmp_path / "in"), Path("names.txt")
    labels.write_text("\n".join("abcdefghi"))
    job_arguments = [sources, "--out", "out/results.csv", "--labels", labels, "--resume"]

    def assert_rejected(message, *arguments, **options):
        with pytest.raises(bw.Error, match=message):
            run_job(*job_arguments, *arguments, **options)

    with start_job(*job_arguments) as process:
        wait_for_journal(process, 5_000)
        process.send_signal(signal.SIGSTOP)
        assert_rejected("Another run")
    expected_files, journal = read_files(Path("out")), Path("out/.results.csv.journal")
    assert_rejected(r"--conf was not set, and is now 0\.5", "--conf", 0.5)
    assert_rejected("--every was 1, and is now 2", "--every", 2)
    assert_rejected("were 10 files, and are now 11", demo.IMAGE)
    # This appends ONNX's doc_string field, so the model still loads.
    Path("other.onnx").write_bytes(demo.MODEL.read_bytes() + b"\x32\x01x")
    assert_rejected("another model", model="other.onnx")
    os.utime(sources / "c.mp4", (0, 0))
    assert_rejected("sources differ")
    labels.write_text("\n".join("ihgfedcba"))
    assert_rejected("--labels was")
    assert read_files(Path("out")) == expected_files
    journal.write_bytes(journal.read_bytes().replace(b'_version": 1', b'_version": 2', 1))
    assert_rejected("format version 2")
    journal.write_text("{")
    assert_rejected("is damaged")


def test_a_finished_job_is_not_resumed():
    assert run_job(demo.IMAGE, "--out", "results.csv", "--resume") == 0
    expected_files = read_files()
    with pytest.raises(bw.Error, match="no interrupted job"):
        run_job(demo.IMAGE, "--out", "results.csv", "--resume", "--conf", 0.9)
    assert read_files() == expected_files and list(expected_files) == ["results.csv"]
