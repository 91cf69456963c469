"""Which signals stop a job, and which abort it."""

import signal
import sys

import pytest

from boxwright.cli.terminal import handle_stop_signals

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


def test_only_a_later_signal_aborts(monkeypatch):
    with handle_stop_signals() as stop:
        monkeypatch.setattr("boxwright.cli.terminal._DUPLICATE_SIGNAL_SECONDS", 120)
        stop.may_abort = True
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
        assert stop.is_set()
        monkeypatch.setattr("boxwright.cli.terminal._DUPLICATE_SIGNAL_SECONDS", -1)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        stop.may_abort = False
        signal.raise_signal(signal.SIGINT)


def test_sighup_stays_ignored_under_nohup():
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with handle_stop_signals() as stop:
            signal.raise_signal(signal.SIGHUP)
            assert not stop.is_set()
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
