"""Removes credentials from URLs, for source names, logs and errors."""

from __future__ import annotations

import re

MASK = "***"
NETWORK_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https", "udp", "tcp", "srt")
# pathlib collapses the two slashes after a scheme into one, or into a backslash on Windows.
_SCHEME = rf"(?:[a-z][a-z0-9+.-]{{1,15}}://|(?:{'|'.join(NETWORK_SCHEMES)}):[/\\])"
_URL_START = re.compile(_SCHEME, re.IGNORECASE)
_URL_IN_TEXT = re.compile(rf"{_SCHEME}\S*[^\s.,:;)'\"]", re.IGNORECASE)
_HOST = re.compile(r"(?P<name>\[[^\]@/]*\]|[^\s:@/\\?#&=]*)(?P<port>:\d+)?(?=[/\\?#]|\Z)")
_LITERAL_HOST = re.compile(r"\[.*\]|\d+(\.\d+){3}|localhost")
_PARAMETER = re.compile(r"(?P<separator>[?&;#])(?P<key>[\w.\[\]-]*=)?[^&;]*")


def is_url(text: str) -> bool:
    return _URL_START.match(text) is not None


def redact_url(url: str) -> str:
    """Drop the user and password, and mask every parameter value.

    `urllib.parse` is not enough: users type passwords with an unescaped @, /, ? or #, before the
    host as well as in the query.
    """
    scheme = _URL_START.search(url)
    if scheme is None:
        return url
    prefix, remainder = url[: scheme.end()], url[scheme.end() :]
    for host_index in (0, *(match.end() for match in re.finditer("@", remainder))):
        if re.search(r"[/?].*=", remainder[:host_index]):
            break  # The @ may be in a parameter value, so the text after it may be secret too.
        if _starts_with_host(remainder[host_index:], follows_userinfo=host_index > 0):
            return prefix + _mask_parameters(remainder[host_index:])
    return prefix + MASK


def redact_text(text: str) -> str:
    """Apply `redact_url` to each URL in `text` that is not redacted yet."""

    def redact_match(match: re.Match[str]) -> str:
        url = match[0]
        has_secret = re.search(r"@|=(?!\*\*\*)", url)
        return redact_url(url) if has_secret else url

    return _URL_IN_TEXT.sub(redact_match, text)


def _starts_with_host(text: str, follows_userinfo: bool) -> bool:
    """False if the apparent host could be part of a user name or password."""
    host = _HOST.match(text)
    if host is None:
        return False
    before_at_sign, at_sign, _ = text[host.end() :].partition("@")
    if not at_sign or _LITERAL_HOST.fullmatch(host["name"]):
        return True
    is_in_parameter = re.match(r"[/\\].*=", before_at_sign) is not None
    return is_in_parameter or not (follows_userinfo or host["port"] or ":" in before_at_sign)


def _mask_parameters(location: str) -> str:
    """Some cameras take `key=value` in the path. A token without a key is masked whole."""
    start = re.search(r"[?#=]", location)
    if start is None:
        return location
    path, parameters = location[: start.start()], location[start.start() :]
    if start[0] == "=":
        path, parameters = f"{path}={MASK}", re.sub(r"\A[^&;]*", "", parameters)
    return path + _PARAMETER.sub(rf"\g<separator>\g<key>{MASK}", parameters)
