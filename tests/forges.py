"""Forges on loopback: a real Gitea, and a scripted GitHub Enterprise that is held to GitHub's API description."""

import base64
import contextlib
import functools
import json
import os
import pwd
import re
import secrets
import shutil
import socket
import subprocess
import tempfile
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlencode, urlsplit

import httpx
import jsonschema
import pytest

from tests.models import wait_until
from tests.repos import git

TOKEN = "scripted-token-0123456789"
_VARIABLES = ("GH_", "GITHUB_", "GITEA_", "GIT_")


def forget_logins(monkeypatch, folder):
    """Hides this machine's tokens and git settings. Returns the file that stands for `~/.gitconfig`."""
    for name in [name for name in os.environ if name.startswith(_VARIABLES) and name != "GIT_EXEC_PATH"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(settings := folder / "gitconfig"))
    settings.write_text("[user]\nname = Test\nemail = test@example.com\n")
    return settings


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


_GITEA_SETTINGS = """\
RUN_MODE = prod
WORK_PATH = {folder}
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = http://127.0.0.1:{port}/
DISABLE_SSH = true
OFFLINE_MODE = true
[database]
DB_TYPE = sqlite3
SQLITE_JOURNAL_MODE = WAL
[security]
INSTALL_LOCK = true
PASSWORD_HASH_ALGO = pbkdf2_v1
[api]
MAX_RESPONSE_ITEMS = 3
[cron.update_checker]
ENABLED = false
[actions]
ENABLED = false
[log]
LEVEL = warn
"""


class Gitea:
    """Repositories are named `owner/name`. Listings have three items a page, so that a few fill several."""

    PASSWORD = "a-password-for-tests"

    def __init__(self, url, client):
        self.url, self._client = url, client

    def api(self, method, path, user="admin", **fields):
        reply = self._client.request(
            method, f"{self.url}/api/v1{path}", json=fields or None, auth=(user, self.PASSWORD)
        )
        assert reply.is_success, f"{method} {path}: {reply.status_code} {reply.text}"
        return reply.json() if reply.content else None

    def user(self):
        name = f"user-{secrets.token_hex(4)}"
        account = {"username": name, "email": f"{name}@example.com", "password": self.PASSWORD}
        self.api("POST", "/admin/users", **account, must_change_password=False)
        return name

    def token(self, user, scopes=("write:repository",)):
        return self.api("POST", f"/users/{user}/tokens", user, name=secrets.token_hex(4), scopes=scopes)["sha1"]

    def repository(self, user, source, name="kernels", private=False):
        """Creates a repository whose branch `main` is the HEAD of `source`."""
        full_name = self.api("POST", "/user/repos", user, name=name, private=private, default_branch="main")[
            "full_name"
        ]
        self.push(source, full_name, "HEAD:refs/heads/main")
        wait_until(lambda: not self.api("GET", f"/repos/{full_name}")["empty"])
        return full_name

    def fork(self, full_name, user):
        return self.api("POST", f"/repos/{full_name}/forks", user, name=full_name.split("/")[1])["full_name"]

    def clone_url(self, full_name):
        return f"{self.url}/{full_name}.git"

    def push(self, source, full_name, refspec):
        """Pushes as a person would, without kernelhone."""
        url = self.clone_url(full_name).replace("://", f"://admin:{self.PASSWORD}@")
        git(source, "-c", "credential.helper=", "push", "--quiet", url, refspec)

    def pulls(self, full_name):
        """The pull requests as Gitea's API gives them, oldest first."""
        found, page = [], 1
        while more := self.api("GET", f"/repos/{full_name}/pulls?state=all&sort=oldest&page={page}"):
            found, page = found + more, page + 1
        return sorted(found, key=lambda pull: pull["number"])

    def close(self, full_name, number):
        self.api("PATCH", f"/repos/{full_name}/pulls/{number}", state="closed")

    def edit(self, full_name, number, **fields):
        self.api("PATCH", f"/repos/{full_name}/pulls/{number}", **fields)

    def merge(self, full_name, number):
        def merged():
            # Gitea refuses until it has looked for conflicts, which it does in the background.
            with contextlib.suppress(AssertionError):
                return self.api("POST", f"/repos/{full_name}/pulls/{number}/merge", Do="merge") is None

        wait_until(merged, 60)


@contextlib.contextmanager
def running_gitea(more_settings=""):
    if not (program := shutil.which("gitea")):
        pytest.skip("needs `gitea` on PATH")
    with tempfile.TemporaryDirectory(prefix="gitea-") as name:
        folder, port = Path(name), free_port()
        (settings := folder / "app.ini").write_text(_GITEA_SETTINGS.format(folder=folder, port=port) + more_settings)
        options = {"cwd": folder, "env": {"PATH": os.environ["PATH"], "HOME": name}}
        # Gitea refuses to run as root.
        if os.getuid() == 0:
            nobody = pwd.getpwnam("nobody")
            options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            options["env"]["USER"] = "nobody"
            for path in (folder, settings):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        command, log = [program, "--config", settings], folder / "output"
        account = ["--username", "admin", "--password", Gitea.PASSWORD, "--email", "admin@example.com", "--admin"]
        for step in (["migrate"], ["admin", "user", "create", *account, "--must-change-password=false"]):
            done = subprocess.run([*command, *step], capture_output=True, text=True, **options)
            assert done.returncode == 0, done.stdout + done.stderr
        # One client serves every request, since making one loads all the certificates.
        client = httpx.Client(trust_env=False, timeout=60, limits=httpx.Limits(max_keepalive_connections=0))
        with (
            client,
            log.open("w") as out,
            subprocess.Popen([*command, "web"], stdout=out, stderr=out, **options) as process,
        ):

            def answers():
                assert process.poll() is None, log.read_text()
                with contextlib.suppress(httpx.TransportError):
                    return client.get(f"http://127.0.0.1:{port}/api/healthz").is_success

            try:
                wait_until(answers)
                yield Gitea(f"http://127.0.0.1:{port}", client)
            finally:
                process.terminate()


@dataclass
class Request:
    method: str
    path: str
    query: dict = field(default_factory=dict)
    body: object = None
    headers: dict = field(default_factory=dict)


@dataclass
class Reply:
    status: int
    body: object
    headers: dict = field(default_factory=dict)


def refusal(status, message, errors=(), **headers):
    body = {"message": message, "documentation_url": "https://docs.example.com/rest"}
    body |= {"errors": [{"resource": "PullRequest", **error} for error in errors]} if errors else {}
    return Reply(status, body, {name.replace("_", "-"): str(value) for name, value in headers.items()})


# An entry of the script: the request is carried out, and its connection is dropped unanswered.
LOST = object()


def _with_nulls(node):
    """OpenAPI 3.0 says `nullable` where JSON Schema has a type."""
    if node.get("nullable") is not True:
        return node
    return {"anyOf": [{"type": "null"}, {name: value for name, value in node.items() if name != "nullable"}]}


@functools.cache
def _descriptions(folder):
    files = [Path(folder) / f"{name}.json" for name in ("api.github.com", "ghes-3.19")]
    return [json.loads(file.read_bytes(), object_hook=_with_nulls) for file in files]


def departures(request, reply):
    """Where an exchange departs from the descriptions in TEST_GITHUB_API. Without that variable, nowhere."""
    folder = os.environ.get("TEST_GITHUB_API")
    descriptions = _descriptions(folder) if folder else []
    return [departure for description in descriptions for departure in _departures(description, request, reply)]


def _departures(description, request, reply):
    components, label = description["components"], f"{request.method} {request.path}"

    def resolved(node):
        return components[node["$ref"].split("/")[2]][node["$ref"].split("/")[3]] if "$ref" in node else node

    def errors(what, value, schema):
        validator = jsonschema.Draft4Validator({"allOf": [schema], "components": components})
        return [f"{label}: {what} {error.json_path}: {error.message[:200]}" for error in validator.iter_errors(value)]

    operations = [
        methods[request.method.lower()]
        for template, methods in description["paths"].items()
        if request.method.lower() in methods and re.fullmatch(re.sub(r"\{.*?\}", "[^/]+", template), request.path)
    ]
    if not operations:
        yield f"{label}: no such operation"
        return
    operation = operations[0]
    parameters = [resolved(parameter) for parameter in operation.get("parameters", [])]
    allowed = {parameter["name"]: parameter["schema"] for parameter in parameters if parameter["in"] == "query"}
    query = {name: int(value) if value.isdigit() else value for name, value in request.query.items()}
    yield from errors("query", query, {"properties": allowed, "additionalProperties": False})
    if "requestBody" in operation:
        schema = operation["requestBody"]["content"]["application/json"]["schema"]
        # GitHub ignores a misspelt field, so the description alone would pass it.
        yield from errors("request", request.body, schema | {"additionalProperties": False})
    elif request.body is not None:
        yield f"{label}: it takes no body"
    if content := resolved(operation["responses"].get(str(reply.status), {})).get("content"):
        yield from errors("reply", reply.body, content["application/json"]["schema"])
    elif reply.status < 300:
        yield f"{label}: it never answers {reply.status}"
    else:
        # Operations do not list what any of them may answer: a bad token, a rate limit, an outage.
        yield from errors("reply", reply.body, components["schemas"]["basic-error"])


_TIME = "2024-01-01T00:00:00Z"
_USER_LINKS = "avatar events followers following gists html organizations received_events repos starred subscriptions"
_REPOSITORY_LINKS = """archive assignees blobs branches clone collaborators comments commits compare contents contributors
    deployments downloads events forks git git_commits git_refs git_tags hooks html issue_comment issue_events issues keys
    labels languages merges milestones mirror notifications pulls releases ssh stargazers statuses subscribers
    subscription svn tags teams trees"""
_REPOSITORY_COUNTS = """forks forks_count network_count open_issues open_issues_count size stargazers_count
    subscribers_count watchers watchers_count"""
_REPOSITORY_FLAGS = (
    "archived disabled fork has_discussions has_downloads has_issues has_pages has_projects has_wiki private"
)
_PULL_LINKS = "comments commits diff html issue patch review_comment review_comments statuses"
_PULL_RELATIONS = "comments commits html issue review_comment review_comments self statuses"


def _all(names, value, suffix=""):
    return {name + suffix: value for name in names.split()}


def _entity(number, url, links):
    return {"id": number, "node_id": f"node{number}", "url": url, **_all(links, url, "_url")}


class GitHub(ThreadingHTTPServer):
    """Keeps repositories and pull requests, and serves git too. All of it needs `TOKEN`.

    Each API request takes the next entry of `script`: a `Reply`, `LOST`, or None for the usual answer.
    Each request of git takes the next `Reply` of `git_script`.
    """

    daemon_threads = True

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.api_url, self.variables = f"{self.url}/api/v3", {"GH_ENTERPRISE_TOKEN": TOKEN}
        self.script, self.requests, self.git_script, self.git_requests, self.departures = [], [], [], [], []
        self.page_size, self.allows_drafts = 100, True
        self._repositories, self._pulls = {}, {}

    def repository(self, full_name, source):
        """Creates a repository whose branch `main` is the HEAD of `source`. A fork is one more with the same source."""
        git(self.folder, "init", "--quiet", "--bare", "--initial-branch=main", self.path(full_name))
        self.push(source, full_name, "HEAD:refs/heads/main")
        (owner, name), url = full_name.split("/"), f"{self.url}/{full_name}"
        user = _entity(1, url, _USER_LINKS) | {"login": owner, "type": "User", "site_admin": False, "gravatar_id": ""}
        self._repositories[full_name.lower()] = (
            _entity(len(self._repositories) + 1, url, _REPOSITORY_LINKS)
            | _all(_REPOSITORY_COUNTS, 0)
            | _all(_REPOSITORY_FLAGS, False)
            | _all("description homepage language license", None)
            | _all("created_at pushed_at updated_at", _TIME)
            | {"name": name, "full_name": full_name, "owner": user, "default_branch": "main"}
            | {"clone_url": self.clone_url(full_name)}
        )
        self._pulls[full_name] = []
        return full_name

    def path(self, full_name):
        """The bare repository."""
        return self.folder / f"{full_name}.git"

    def clone_url(self, full_name):
        return f"{self.url}/{full_name}.git"

    def push(self, source, full_name, refspec):
        """Pushes as a person would, without kernelhone."""
        git(source, "push", "--quiet", self.path(full_name), refspec)

    def pulls(self, full_name):
        """The pull requests as GitHub's API gives them, oldest first."""
        return self._pulls[full_name]

    def close(self, full_name, number):
        self.pulls(full_name)[number - 1].update(state="closed", closed_at=_TIME)

    def edit(self, full_name, number, **fields):
        self.pulls(full_name)[number - 1].update(fields)

    def merge(self, full_name, number):
        """Marks it as merged. No branch moves."""
        self.pulls(full_name)[number - 1].update(state="closed", closed_at=_TIME, merged=True, merged_at=_TIME)

    def answer(self, request):
        if request.path == "/meta":
            return Reply(200, {"verifiable_password_authentication": False})
        if request.headers.get("authorization") != f"Bearer {TOKEN}":
            return refusal(401, "Bad credentials")
        route = re.fullmatch(r"/repos/([^/]+/[^/]+)(/pulls)?(?:/(\d+))?", request.path)
        if not route or not (repository := self._repositories.get(route[1].lower())):
            return refusal(404, "Not Found")
        pulls = self.pulls(repository["full_name"])
        if not route[2]:
            return Reply(200, repository)
        if not route[3]:
            return self._list(request, pulls) if request.method == "GET" else self._open(request.body, repository)
        if not 0 < int(route[3]) <= len(pulls):
            return refusal(404, "Not Found")
        if too_long := self._too_long(request.body or {}):
            return too_long
        pulls[int(route[3]) - 1].update(request.body or {})
        return Reply(200, pulls[int(route[3]) - 1])

    def _list(self, request, pulls):
        query = {"state": "open", "head": "", "page": 1, "per_page": 30} | request.query
        pulls = [pull for pull in pulls[::-1] if query["state"] in ("all", pull["state"])]
        pulls = [pull for pull in pulls if ":" not in query["head"] or pull["head"]["label"] == query["head"]]
        page, size = int(query["page"]), min(int(query["per_page"]), self.page_size)
        link = f'<{self.api_url}{request.path}?{urlencode(request.query | {"page": page + 1})}>; rel="next"'
        return Reply(200, pulls[(page - 1) * size : page * size], {"link": link} if page * size < len(pulls) else {})

    def _too_long(self, fields):
        if len(fields.get("body") or "") <= 65536:
            return None
        error = {"code": "custom", "field": "body", "message": "body is too long (maximum is 65536 characters)"}
        return refusal(422, "Validation Failed", [error])

    def _branch(self, repository, ref):
        with contextlib.suppress(subprocess.CalledProcessError):
            sha = git(self.path(repository["full_name"]), "rev-parse", "--verify", f"refs/heads/{ref}").strip()
            user = repository["owner"]
            return {"label": f"{user['login']}:{ref}", "ref": ref, "sha": sha, "repo": repository, "user": user}
        return None

    def _open(self, fields, repository):
        owner, _, ref = fields["head"].rpartition(":")
        source = fields.get("head_repo") or f"{owner or repository['owner']['login']}/{repository['name']}"
        source, pulls = self._repositories.get(source.lower()), self.pulls(repository["full_name"])
        sides = {"head": source and self._branch(source, ref), "base": self._branch(repository, fields["base"])}
        if missing := [{"field": name, "code": "invalid"} for name, side in sides.items() if not side]:
            return refusal(422, "Validation Failed", missing)
        if too_long := self._too_long(fields):
            return too_long
        if fields.get("draft") and not self.allows_drafts:
            message = "Draft pull requests are not supported in this repository."
            return refusal(422, "Validation Failed", [{"code": "custom", "message": message}])
        taken = [(pull["state"], pull["head"]["repo"], pull["head"]["ref"], pull["base"]["ref"]) for pull in pulls]
        if ("open", source, ref, fields["base"]) in taken:
            message = f"A pull request already exists for {sides['head']['label']}."
            return refusal(422, "Validation Failed", [{"code": "custom", "message": message}])
        number = len(pulls) + 1
        git(self.path(repository["full_name"]), "fetch", "--quiet", self.path(source["full_name"]), f"{ref}:refs/pull/{number}/head")  # fmt: skip
        url = f"{repository['html_url']}/pull/{number}"
        pulls.append(
            _entity(number, url, _PULL_LINKS)
            | _all("assignee auto_merge closed_at merge_commit_sha mergeable merged_at merged_by milestone", None)
            | _all("additions changed_files comments commits deletions review_comments", 0)
            | _all("locked maintainer_can_modify merged", False)
            | _all("created_at updated_at", _TIME)
            | {"_links": _all(_PULL_RELATIONS, {"href": url}), "labels": [], "mergeable_state": "unknown"}
            | {"number": number, "state": "open", "user": source["owner"], "author_association": "OWNER", **sides}
            | {"title": fields["title"], "body": fields.get("body") or None, "draft": fields.get("draft", False)}
        )
        return Reply(201, pulls[-1])


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _handle(self):
        url, server = urlsplit(self.path), self.server
        content = self._content()
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, url.path.removeprefix("/api/v3"), dict(parse_qsl(url.query)), None, headers)
        if not url.path.startswith("/api/v3/"):
            server.git_requests.append(request)
            return self._send(server.git_script.pop(0) if server.git_script else self._git(request, content))
        request.body = json.loads(content) if content else None
        server.requests.append(request)
        entry = server.script.pop(0) if server.script else None
        reply = entry if isinstance(entry, Reply) else server.answer(request)
        # A page of bytes stands for a proxy's, which GitHub does not describe.
        server.departures += [] if isinstance(reply.body, bytes) else departures(request, reply)
        return None if entry is LOST else self._send(reply)

    do_GET = do_POST = do_PATCH = _handle

    def _content(self):
        if self.headers["transfer-encoding"] != "chunked":
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        content = b""
        while size := int(self.rfile.readline(), 16):
            content += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return content

    def _git(self, request, content):
        login = base64.b64decode(request.headers.get("authorization", "").removeprefix("Basic "))
        if login.partition(b":")[2] != TOKEN.encode():
            return Reply(401, b"", {"www-authenticate": 'Basic realm="GitHub"'})
        variables = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(self.server.folder),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": request.headers.get("git-protocol", ""),
            "REMOTE_USER": "test",
            "REQUEST_METHOD": request.method,
            "PATH_INFO": request.path,
            "QUERY_STRING": urlencode(request.query),
            "CONTENT_TYPE": request.headers.get("content-type", ""),
            "HTTP_CONTENT_ENCODING": request.headers.get("content-encoding", ""),
        }
        printed = subprocess.run(["git", "http-backend"], env=variables, input=content, capture_output=True).stdout
        lines, _, body = printed.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in lines.decode().lower().splitlines())
        return Reply(int(headers.pop("status", "200")[:3]), body, headers)

    def _send(self, reply):
        content = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        usual = {"content-type": "application/json", "date": self.date_time_string()}
        usual |= {"x-github-enterprise-version": "3.19.0", "content-length": str(len(content))}
        self.send_response_only(reply.status)
        for name, value in (usual | reply.headers).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)


@contextlib.contextmanager
def scripted_github():
    with tempfile.TemporaryDirectory(prefix="github-") as folder, GitHub(Path(folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
        assert not server.departures, "\n".join(server.departures)
