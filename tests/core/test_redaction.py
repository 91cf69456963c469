"""Credentials are removed from URLs."""

import itertools

import pytest

from boxwright.core.redaction import redact_text, redact_url


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://camera:554/live", "rtsp://camera:554/live"),
        ("rtsp://admin:a@b/c@camera/live", "rtsp://camera/live"),
        ("rtsp://admin:a?b#c@[::1]:554/live", "rtsp://[::1]:554/live"),
        ("rtsp://me@example.com:123/x@camera/live", "rtsp://camera/live"),
        ("http://camera/a?user=u&password=a@b", "http://camera/a?user=***&password=***"),
        ("http://u:p@camera:80/a?password=a@b/c", "http://camera:80/a?password=***"),
        ("http://camera/a?TOKEN#key=value", "http://camera/a?***"),
        (
            "rtsp://camera/user=u&password=a@b&channel=1",
            "rtsp://camera/user=***&password=***&channel=***",
        ),
        ("https://example.com/video@2x.mp4", "https://example.com/video@2x.mp4"),
        ("rtsp:/admin:secret@camera/live", "rtsp:/camera/live"),
        ("camera:0", "camera:0"),
    ],
)
def test_redacted_name(url, expected):
    assert redact_url(url) == expected
    assert redact_text(f"Cannot read {url}: refused.") == f"Cannot read {expected}: refused."


@pytest.mark.parametrize(
    "template",
    [
        "rtsp://admin:{}@camera/live",
        "rtsp://admin:{}@10.0.0.1:554/live?password={}",
        "http://camera:8080/live?user=admin&password={}&channel=1",
        "http://camera?password={}",
        "http://admin:{}@camera?password={}",
        "rtsp://camera:554/user=admin_password={}&channel=1",
    ],
)
def test_redaction_removes_the_whole_password(template):
    for first, second in itertools.product("@/?#&;:% ", repeat=2):
        url = template.replace("{}", f"SECRET{first}SECRET{second}SECRET")
        assert "SECRET" not in redact_url(url), url
