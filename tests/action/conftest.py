import pytest

from tests.forges import forget_logins


@pytest.fixture(autouse=True)
def git_settings(monkeypatch, tmp_path):
    return forget_logins(monkeypatch, tmp_path)
