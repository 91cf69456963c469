"""Files over HTTP, certificate authorities, and credentials in URLs. Servers are on loopback."""

import itertools
import shutil
import socket
import ssl
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
from typer.testing import CliRunner

import boxwright as bw
from boxwright import demo
from boxwright.cli.main import app
from tests.support import specs
from tests.support.media_files import FRAME_COUNT, encode_video, serve_directory


@pytest.fixture(scope="module")
def detector():
    return bw.load(
        specs.create_row_spec(size=(32, 32)), engine=lambda _: specs.create_row_tensor([])
    )


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """Return the path of a self-signed certificate for 127.0.0.1, and a server's context for it."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    directory = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out ca.pem -days 2 "
        "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "ca.pem", directory / "key.pem")
    return directory / "ca.pem", context


def read_indices(detector, url, **options):
    results = itertools.islice(bw.stream(detector, url, **options), 3 * FRAME_COUNT)
    return [result.index for result in results]


@pytest.mark.parametrize("name", ["a.ts", "a.flv", "a.mkv", "a.h264"])
def test_http_file_is_read_once(tmp_path, detector, name):
    encode_video(tmp_path / name)
    with serve_directory(tmp_path) as url:
        assert read_indices(detector, f"{url}/{name}") == list(range(FRAME_COUNT))


def test_http_file_of_unknown_length_is_not_repeated(tmp_path, detector):
    encode_video(tmp_path / "a.ts", rate=1)
    with serve_directory(tmp_path, sends_length=False) as url:
        assert read_indices(detector, f"{url}/a.ts")[-1] == FRAME_COUNT - 1


@pytest.mark.parametrize("name", ["a.ts", "a.flv", "a.mkv", "a.avi"])
def test_damaged_or_interrupted_http_file_is_an_error(tmp_path, detector, name):
    content = encode_video(tmp_path / name).read_bytes()
    length = len(content) // 3
    with serve_directory(tmp_path, missing_byte_count=length) as url, pytest.raises(bw.Error):
        read_indices(detector, f"{url}/{name}")
    (tmp_path / name).write_bytes(content[:length] + bytes(length) + content[2 * length :])
    with serve_directory(tmp_path) as url, pytest.raises(bw.Error, match="frames"):
        read_indices(detector, f"{url}/{name}")


def test_missing_playlist_segment_is_reported(tmp_path, detector, caplog):
    encode_video(tmp_path / "a.m3u8", options={"hls_time": "1", "hls_playlist_type": "vod"})
    with serve_directory(tmp_path) as url:
        assert len(read_indices(detector, f"{url}/a.m3u8")) == FRAME_COUNT and not caplog.text
        (tmp_path / "a1.ts").unlink()
        try:
            read_indices(detector, f"{url}/a.m3u8")
        except bw.Error as error:
            assert "damaged" in str(error)
        else:
            assert "Segments may be missing" in caplog.text


@pytest.mark.parametrize("name", ["a.mkv", "a.m3u8"])
def test_https_verifies_against_ca_file(tmp_path, detector, certificate, name):
    ca_file, context = certificate
    options = {"hls_time": "1", "hls_playlist_type": "vod"} if name == "a.m3u8" else None
    encode_video(tmp_path / name, options=options)
    with serve_directory(tmp_path, context) as url:
        assert read_indices(detector, f"{url}/{name}", ca_file=ca_file) == list(range(FRAME_COUNT))
        with pytest.raises(bw.Error, match="--ca-file"):
            read_indices(detector, f"{url}/{name}")
        with pytest.raises(bw.Error, match="must name this host"):
            read_indices(
                detector, f"{url}/{name}".replace("127.0.0.1", "localhost"), ca_file=ca_file
            )


@pytest.mark.skipif(sys.platform != "linux", reason="FFmpeg uses the system's store elsewhere")
def test_https_uses_the_system_certificates(tmp_path, detector, certificate, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate[0]))
    encode_video(tmp_path / "a.ts")
    with serve_directory(tmp_path, certificate[1]) as url:
        assert len(read_indices(detector, f"{url}/a.ts")) == FRAME_COUNT


def test_ca_file_option(tmp_path, certificate):
    encode_video(tmp_path / "a.ts")
    with serve_directory(tmp_path, certificate[1]) as url:
        arguments = ["detect", demo.MODEL, f"{url}/a.ts", "--ca-file", certificate[0]]
        result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == 0 and f"{FRAME_COUNT} frames" in result.output


@pytest.mark.parametrize("ca_file", ["missing.pem", __file__, 5])
def test_invalid_ca_file(detector, ca_file):
    with pytest.raises(bw.Error, match="Cannot read ca_file"):
        bw.stream(detector, [], ca_file=ca_file)


def test_errors_contain_no_credentials(tmp_path, detector):
    with serve_directory(tmp_path) as base_url:
        url = base_url.replace("//", "//admin:SECRET@") + "/a.jpg?password=a@SECRET"
        for call in (
            lambda: list(bw.stream(detector, url)),
            lambda: list(bw.stream(detector, Path(url))),
            lambda: detector(url),
            lambda: bw.load(url),
            lambda: bw.evaluate(detector, url),
        ):
            with pytest.raises(bw.Error) as exception_info:
                call()
            assert "SECRET" not in "".join(traceback.format_exception(exception_info.value))


def test_srt_error_names_the_remedy(detector):
    with socket.socket(type=socket.SOCK_DGRAM) as server, pytest.raises(bw.Error) as exception_info:
        server.bind(("127.0.0.1", 0))  # SRT uses UDP. This socket never responds.
        read_indices(detector, f"srt://127.0.0.1:{server.getsockname()[1]}", timeout=0.5)
    assert "Protocol not found" not in str(exception_info.value) or "Relay" in str(
        exception_info.value
    )
