"""Which token and which API belong to which host. Nothing here opens a connection."""

import pytest

from kernelhone.errors import ForgeError
from kernelhone.publish.forges import servers, tokens
from kernelhone.publish.forges.addresses import parse

HOST = "git.example.com"
ALL = "GH_TOKEN GITHUB_TOKEN GH_ENTERPRISE_TOKEN GITHUB_ENTERPRISE_TOKEN GITEA_TOKEN"


@pytest.mark.parametrize(
    ("kind", "host", "present", "named", "expected"),
    [
        ("github", "github.com", ALL, {}, "GH_TOKEN"),
        ("github", "github.com", "GITHUB_TOKEN", {"GITHUB_SERVER_URL": "https://github.com"}, "GITHUB_TOKEN"),
        ("github", "github.com", "GITHUB_TOKEN", {"GITHUB_SERVER_URL": f"https://{HOST}"}, None),
        ("github", "github.com", "GH_ENTERPRISE_TOKEN GITHUB_ENTERPRISE_TOKEN GITEA_TOKEN", {}, None),
        ("github", HOST, ALL, {}, "GH_ENTERPRISE_TOKEN"),
        ("github", HOST, "GITHUB_ENTERPRISE_TOKEN", {}, "GITHUB_ENTERPRISE_TOKEN"),
        ("github", HOST, "GH_TOKEN GITHUB_TOKEN GITEA_TOKEN", {"GITHUB_SERVER_URL": "https://github.com"}, None),
        ("github", HOST, "GH_TOKEN GITHUB_TOKEN", {"GITHUB_SERVER_URL": f"https://{HOST}/"}, "GITHUB_TOKEN"),
        ("github", HOST, ALL, {"GH_HOST": "other.example.com"}, None),
        ("github", "acme.ghe.com", ALL, {}, "GH_ENTERPRISE_TOKEN"),
        ("github", "acme.ghe.com", "GH_TOKEN", {}, None),
        ("github", "acme.ghe.com", "GH_TOKEN", {"GH_HOST": "acme.ghe.com"}, "GH_TOKEN"),
        ("github", "github.com.example.com", "GH_TOKEN GITHUB_TOKEN", {}, None),
        ("gitea", HOST, ALL, {}, "GITEA_TOKEN"),
        ("gitea", HOST, ALL.removesuffix("GITEA_TOKEN"), {}, None),
        ("gitea", HOST, ALL, {"GITEA_SERVER_URL": "https://other.example.com"}, None),
    ],
)
def test_token_goes_only_to_the_host_that_it_is_for(monkeypatch, kind, host, present, named, expected):
    for name, value in ({name: f"value-of-{name}\n" for name in present.split()} | named).items():
        monkeypatch.setenv(name, value)
    assert tokens.find(kind, host, host) == (expected and tokens.Token(expected, f"value-of-{expected}"))


def test_api_on_another_host_than_the_remote_gets_a_token_only_once_the_environment_names_it(monkeypatch):
    monkeypatch.setenv("GITEA_TOKEN", "0123456789")
    with pytest.raises(ForgeError, match=f"Set GITEA_SERVER_URL to {HOST}"):
        tokens.require("gitea", HOST, "ssh.example.com")
    monkeypatch.setenv("GITEA_SERVER_URL", HOST)
    token = tokens.require("gitea", HOST, "ssh.example.com")
    assert (token.value, token.value in repr(token)) == ("0123456789", False)


def test_token_that_no_header_could_hold_is_refused_unseen(monkeypatch):
    monkeypatch.setenv("GITEA_TOKEN", "s3cr3t\nmore")
    with pytest.raises(ForgeError, match="GITEA_TOKEN holds") as refused:
        tokens.find("gitea", HOST, HOST)
    assert "s3cr3t" not in str(refused.value)


@pytest.mark.parametrize(
    ("url", "kind", "api_url", "expected"),
    [
        ("git@github.com:a/b.git", None, None, ("github", "https://api.github.com", "github.com")),
        ("acme@acme.ghe.com:a/b", None, None, ("github", "https://api.acme.ghe.com", "acme.ghe.com")),
        (f"ssh://git@{HOST}:2222/a/b", "github", None, ("github", f"https://{HOST}/api/v3", HOST)),
        (f"https://{HOST}:3000/code/a/b", "gitea", None, ("gitea", f"https://{HOST}:3000/code/api/v1", HOST)),
        ("git@work:a/b", None, "https://api.github.com/", ("github", "https://api.github.com", "github.com")),
        ("git@work:a/b", None, f"https://api.{HOST}/api/v1", ("gitea", f"https://api.{HOST}/api/v1", f"api.{HOST}")),
    ],
)
def test_api_is_found_from_the_remote(monkeypatch, url, kind, api_url, expected):
    monkeypatch.delattr(servers, "client")
    server = servers.locate(parse(url), kind, api_url)
    assert (server.kind, server.api_url, server.host) == expected


@pytest.mark.parametrize("api_url", [HOST, f"https://me:s3cr3t@{HOST}/api/v1", f"https://{HOST}/api/v1?token=s3cr3t"])
def test_bad_api_url_is_refused_without_its_login(api_url):
    with pytest.raises(ForgeError, match="cannot be the URL") as refused:
        servers.locate(parse("git@work:a/b"), "gitea", api_url)
    assert "s3cr3t" not in str(refused.value)
