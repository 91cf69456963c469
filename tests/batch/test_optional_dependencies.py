"""The options that need the ray and parquet extras, and their validation."""

import csv
import os
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import boxwright as bw
from boxwright import demo
from tests.support.batch_jobs import LINUX_ONLY, read_files, run_job, start_job

pytestmark = LINUX_ONLY


def test_parquet_has_the_same_rows_as_csv(archive, monkeypatch):
    monkeypatch.setattr("boxwright.reporting.writers._PARQUET_ROW_GROUP_SIZE", 20)
    for output_name in ("results.csv", "results.parquet"):
        run_job(archive / "c.mp4", "--out", output_name)
    table = pq.ParquetFile("results.parquet")
    rows = [{key: str(cell) for key, cell in row.items()} for row in table.read().to_pylist()]
    assert rows == list(csv.DictReader(Path("results.csv").read_text().splitlines()))
    assert table.num_row_groups > 1 and table.schema_arrow.field("frame").type == "int64"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["camera:0", "--ray", "local"], "takes only files"),
        (["rtsp://127.0.0.1/a", "--resume", "--out", "a.csv"], "takes only files"),
        (["--ray", "local", "--draw", "annotated"], "cannot draw"),
        (["--ray", "local", "--device", "cuda:1"], "expected cuda, as Ray assigns"),
        (["--resume"], "needs the --out"),
        (["--workers", "2"], "Add --ray"),
        (["--ray", "auto"], r"\.\[ray\]"),
        (["--ray", "head"], "HOST:PORT"),
        (["--out", "a.parquet"], r"\.\[parquet\]"),
    ],
)
def test_invalid_options_and_missing_extras_are_rejected(arguments, message, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # The job sets Ray's variables.
    for module in ("ray", "pyarrow.parquet"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(bw.Error, match=message):
        run_job(demo.IMAGE, *arguments)
    assert not read_files()


def test_a_default_job_imports_neither_extra(archive):
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    with start_job(archive / "c.mp4", "--out", "results.csv", env=environment) as process:
        lines = process.communicate()[0].splitlines()
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}
    assert "numpy" in packages and not packages & {"ray", "pyarrow"}
