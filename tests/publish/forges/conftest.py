import pytest

from kernelhone.publish.forges import waiting
from tests.forges import TOKEN, forget_logins, scripted_github
from tests.repos import git, make_repo


@pytest.fixture(autouse=True)
def git_settings(monkeypatch, tmp_path):
    return forget_logins(monkeypatch, tmp_path)


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """Each pause is noted and not taken."""
    noted = []
    monkeypatch.setattr(waiting, "pause", noted.append)
    return noted


@pytest.fixture
def repo(tmp_path, git_settings):
    return make_repo(tmp_path / "my répo", {"ops.py": "BLOCK = 128\n"})


@pytest.fixture
def commit(repo):
    """Makes a commit on top of HEAD, and moves no ref."""

    def make(message="Tune"):
        (repo / "ops.py").write_text(f"# {message}\n")
        git(repo, "add", ".")
        tree = git(repo, "write-tree").strip()
        git(repo, "reset", "--quiet", "--hard")
        return git(repo, "commit-tree", tree, "-p", "HEAD", "-m", message).strip()

    return make


@pytest.fixture
def github(repo, monkeypatch):
    """It holds `acme/kernels`, which is the repository's `origin`."""
    with scripted_github() as server:
        git(repo, "remote", "add", "origin", server.clone_url(server.repository("acme/kernels", repo)))
        monkeypatch.setenv("GH_ENTERPRISE_TOKEN", TOKEN)
        yield server
