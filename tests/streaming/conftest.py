import pytest

from tests.support.streams import assert_no_leaked_threads


@pytest.fixture(autouse=True)
def check_thread_leaks():
    yield
    assert_no_leaked_threads()
