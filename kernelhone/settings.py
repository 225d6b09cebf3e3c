"""Settings: flags first, then `KERNELHONE_*` variables, then `kernelhone.toml` or `[tool.kernelhone]`."""

import contextlib
import json
import re
import shlex
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsError

from kernelhone import limits
from kernelhone.domain import Kind, Option
from kernelhone.errors import InputError

MAX_WORKLOADS = 1000
_BUDGET_WITH_A_MODEL_S = 3600
# What `worker/serving.py` prints after each run of a server's client.
LOAD_METRIC = r"the load took ([\d.]+) s"
_UNIT_S = {"h": 3600, "m": 60, "s": 1, "": 1}
_GOAL_SIGNS = {
    "higher": r"(/|per[ _])\s*(s|sec|second)\b|throughput|flops|bandwidth|\b[tfq]ps\b",
    "lower": r"time|latency|elapsed|(?<![a-z])([mnuµ]?s|sec|seconds)(?![a-z])",
}
_DURATION_PART = r"(\d+(?:\.\d+)?)\s*(h|m|s|$)\s*"


def _seconds(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if not re.fullmatch(f"(?:{_DURATION_PART})+", text):
        raise ValueError("expected a duration such as 90s, 5m or 1h30m")
    return sum(float(number) * _UNIT_S[unit] for number, unit in re.findall(_DURATION_PART, text))


def _resizings(value: object) -> object:
    """Parses a shape such as `"1024=4096,2048=512"`, which stands for a call with those two sizes changed."""
    if not isinstance(value, str):
        return value
    if not re.fullmatch(r"\d+=[1-9]\d*(,\d+=[1-9]\d*)*", text := value.replace(" ", "")):
        raise ValueError("expected CAPTURED=NEW sizes such as 1024=4096 or 1024=4096,2048=512")
    return dict(pair.split("=") for pair in text.split(","))


def _has_words(command: str) -> str:
    if not shlex.split(command):
        raise ValueError("expected a command such as 'pytest tests/'")
    return command


def _is_host(text: str) -> str:
    if not re.fullmatch(r"(ssh://)?(\w[\w.+-]*@)?[\w\[][\w.:\[\]-]*", text):
        raise ValueError("expected HOST, USER@HOST or ssh://USER@HOST:PORT")
    return text


CommandLine = Annotated[str, AfterValidator(_has_words)]
Shapes = list[Annotated[dict[int, int], BeforeValidator(_resizings)]]
Seconds = Annotated[float, BeforeValidator(_seconds), Field(gt=0, allow_inf_nan=False)]
Money = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Policy = Literal["exact", "safe", "fast"]


# These hold a command line or an address, and so may hold a key.
COMMAND_SETTINGS = ("test", "client", "ready")


class Workload(BaseModel):
    """One of a batch's commands. `tests` are evidence of correctness, and are never timed."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    command: CommandLine
    name: str = ""
    folder: str = "."
    tests: bool = False
    weight: float = Field(1, gt=0, allow_inf_nan=False)
    metric: str | None = None
    metric_goal: Literal["lower", "higher"] | None = None
    step: str | None = None
    client: CommandLine | None = None
    ready: str | None = None
    shapes: Shapes | None = None
    workload_timeout: Seconds | None = None

    @model_validator(mode="before")
    @classmethod
    def _is_named(cls, given: Any) -> Any:
        if not isinstance(given := {"command": given} if isinstance(given, str) else given, dict):
            return given
        return {"name": given.get("command")} | {key.replace("-", "_"): value for key, value in given.items()}

    @property
    def own_settings(self) -> dict[str, Any]:
        return self.model_dump(include=set(Settings.model_fields), exclude_none=True)


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    budget: Seconds = 480
    policy: Policy = "safe"
    max_error: float | None = Field(None, gt=0, lt=1)
    max_memory_growth: float = Field(0.1, ge=0)
    metric: str | None = None
    metric_goal: Literal["lower", "higher"] | None = None
    step: str | None = None
    # A server is sent the load that `client` makes, once `ready` says that it listens.
    client: CommandLine | None = None
    ready: str | None = Field(None, min_length=1)
    stop_after: Seconds = 20
    package: list[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")]] = []
    test: CommandLine | None = None
    reference: list[Annotated[str, Field(pattern=r"^[^:]+\.py:[\w.]+$")]] = []
    probe: str | None = None
    # By site and then by argument: a kind of tensor, a tensor's special values, or an option's values.
    domain: dict[str, dict[str, Kind | list[Option]]] = {}
    shapes: Shapes = []
    skills: Path | None = None
    target: Literal["sm_90", "gfx942"] = "sm_90"
    tuning_cache: bool = True
    workload_timeout: Seconds = 600
    worker_timeout: Seconds = 120
    memory_limit_gb: float | None = Field(None, gt=0, allow_inf_nan=True)
    process_limit: int = Field(256, gt=0)
    capture_limit_gb: float = Field(4, gt=0)
    isolation: bool = True
    network: bool = False
    readable: list[Path] = []
    writable: list[Path] = []
    site: list[Annotated[str, Field(pattern=r"^([^:]+\.py:)?[\w.]+$")]] = []
    rules: bool = True
    # The server's address and key are never settings, which a repository's own file may set and the ledger keeps.
    model: str | None = Field(None, min_length=1)
    replay: Path | None = None
    model_skills: bool = True
    model_tools: bool = True
    model_timeout: Seconds = 600
    reasoning_effort: Literal["auto", "none", "minimal", "low", "medium", "high", "xhigh", "max"] = "high"
    memory: bool = True
    share_memory: bool = False
    temperature: float | None = Field(None, ge=0, le=2)
    drafts: int = Field(3, ge=1, le=16)
    kept_drafts: int = Field(2, ge=1)
    repairs: int = Field(3, ge=0)
    turns: int = Field(60, ge=1)
    context_tokens: int = Field(128_000, ge=2048)
    reply_tokens: int = Field(32_000, ge=16)
    token_limit: int = Field(10_000_000, ge=0)
    cost_limit: Money | None = None
    input_price: Money | None = None
    cached_price: Money | None = None
    cache_write_price: Money | None = None
    output_price: Money | None = None
    tracing: bool = False
    workloads: list[Workload] = Field([], max_length=MAX_WORKLOADS)
    batch_budget: Seconds = 8 * 3600
    site_budget: Seconds = 1800
    formatter: CommandLine | Literal[""] | None = None
    backend: Literal["local", "ssh", "ray"] = "local"
    jobs_per_gpu: int = Field(1, ge=1, le=16)
    host: list[Annotated[str, AfterValidator(_is_host)]] = []
    ssh: CommandLine = "ssh"
    remote_python: str = "python3"
    remote_repo: str | None = None
    ray_address: str = "auto"

    @property
    def commands(self) -> list[str | None]:
        return [getattr(self, name) for name in COMMAND_SETTINGS]

    @property
    def uses_model(self) -> bool:
        return bool(self.model or self.replay)

    @property
    def goal(self) -> str | None:
        """Whether a lower or a higher metric is better: as stated, or else as the words of its pattern suggest."""
        words = re.sub(r"\\[A-Za-z]|\[.*?\]", " ", self.metric or "").lower()
        return self.metric_goal or next((goal for goal, signs in _GOAL_SIGNS.items() if re.search(signs, words)), None)

    @model_validator(mode="before")
    @classmethod
    def _defaults_follow_the_others(cls, given: Any) -> Any:
        if isinstance(given, dict) and (given.get("model") or given.get("replay")):
            given = {"budget": _BUDGET_WITH_A_MODEL_S} | given
        if isinstance(given, dict) and given.get("client") and not given.get("metric"):
            given = given | {"metric": LOAD_METRIC}
        return given

    @field_validator("metric")
    @classmethod
    def _metric_has_one_group(cls, pattern: str | None) -> str | None:
        try:
            with limits.parsing():
                if pattern is not None and re.compile(pattern).groups != 1:
                    raise ValueError(r"needs exactly one group around the number, as in 'step ([\d.]+) ms'")
        except (re.error, OverflowError) as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return pattern

    @field_validator("ready")
    @classmethod
    def _ready_can_be_tested(cls, ready: str | None) -> str | None:
        try:
            with limits.parsing():
                re.compile("" if ready is None or ready.startswith(("http://", "https://")) else ready)
        except (re.error, OverflowError) as error:
            raise ValueError(f"expected a URL, a port or a regular expression: {error}") from None
        return ready

    @field_validator("probe")
    @classmethod
    def _probe_is_within_limits(cls, text: str | None) -> str | None:
        """Checks only the text's size and depth. Whether it is a probe is for the judge to say."""
        with contextlib.suppress(json.JSONDecodeError), limits.parsing():
            limits.check_document(json.loads(text or "null"))
        return text

    @field_validator("workloads")
    @classmethod
    def _names_differ(cls, workloads: list[Workload]) -> list[Workload]:
        if twice := [name for name, count in Counter(workload.name for workload in workloads).items() if count > 1]:
            raise ValueError(f"two are called `{twice[0]}`; give one another `name`")
        return workloads

    @field_validator("readable", "writable")
    @classmethod
    def _paths_are_absolute(cls, paths: list[Path]) -> list[Path]:
        return [path.expanduser().absolute() for path in paths]

    @field_validator("skills", "replay")
    @classmethod
    def _folders_are_absolute(cls, folder: Path | None) -> Path | None:
        return folder and folder.expanduser().absolute()

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if (self.policy == "fast") != (self.max_error is not None):
            raise ValueError("policy `fast` and `max_error`, the relative error that you allow, go together")
        if self.metric and not self.goal:
            raise ValueError("`metric` names neither a time nor a rate, so give --metric-goal `lower` or `higher`")
        if (self.client is None) != (self.ready is None):
            raise ValueError(
                "`client`, which makes a server's load, and `ready`, which says when to start it, go together"
            )
        if self.metric and self.step:
            raise ValueError("`metric` and `step` each say what to time; give one")
        if (self.input_price is None) != (self.output_price is None):
            raise ValueError("`input_price` and `output_price`, each for a million tokens, go together")
        if self.input_price is None and {self.cost_limit, self.cached_price, self.cache_write_price} != {None}:
            raise ValueError(
                "`cost_limit`, `cached_price` and `cache_write_price` need `input_price` and `output_price`"
            )
        if self.backend == "ssh" and not self.host:
            raise ValueError("the back end `ssh` needs --host")
        if self.backend != "local" and self.replay:
            raise ValueError("`replay` needs the back end `local`")
        return self


class _Environment(BaseSettings, Settings):  # type: ignore[misc]
    """Gives the fields of `Settings` to pydantic's reader of environment variables."""


def load_settings(repo: Path, flags: dict[str, Any]) -> Settings:
    try:
        with limits.parsing():
            variables = EnvSettingsSource(_Environment, env_prefix="KERNELHONE_", env_ignore_empty=True)()
        limits.check_document(variables)
    except (SettingsError, limits.LimitError) as error:
        raise InputError(f"bad KERNELHONE_* variable: {error}", 'A list is JSON, as in ["1024=4096"].') from None
    return _validated(*_read_file(repo), variables, flags)


def amended(settings: Settings, flags: dict[str, Any]) -> Settings:
    return _validated("the run", settings.model_dump(), {}, flags)


def _validated(file: str, table: dict[str, Any], variables: dict[str, Any], flags: dict[str, Any]) -> Settings:
    given = {name: value for name, value in flags.items() if value not in (None, [], ())}
    if "host" in given:
        given.setdefault("backend", "ssh")
    try:
        return Settings.model_validate(table | variables | given)
    except ValidationError as error:
        fault = error.errors()[0]
        message = fault["msg"].removeprefix("Value error, ")
        if not fault["loc"]:
            raise InputError(f"bad settings: {message}") from None
        name = str(fault["loc"][0])
        if name == "workloads" and len(location := fault["loc"]) > 2:
            message = f"`{location[2]}` of entry {int(location[1]) + 1}: {message}"
        elif fault["type"] == "extra_forbidden":
            known = ", ".join(Settings.model_fields)
            where = "" if name in given else f" in {file}"
            raise InputError(f"unknown setting `{name}`{where}", f"The settings are: {known}.") from None
        flag, variable = "--" + name.replace("_", "-"), "KERNELHONE_" + name.upper()
        flag = {"--batch-budget": "--budget", "--workloads": "--workload"}.get(flag, flag)
        origin = flag if name in given else variable if name in variables else f"`{name}` in {file}"
        raise InputError(f"bad setting {origin}: {message} (got {fault['input']!r:.200})") from None


def settings_file(repo: Path) -> str:
    """The name of the repository's file that holds settings, or "" if there is none."""
    name, table = _read_file(repo)
    return name if table or name == "kernelhone.toml" else ""


def _read_file(repo: Path) -> tuple[str, dict[str, Any]]:
    for name, keys in (("kernelhone.toml", ()), ("pyproject.toml", ("tool", "kernelhone"))):
        if not (repo / name).is_file():
            continue
        try:
            table = limits.parse_toml(limits.read_bytes(repo / name, limits.MAX_DOCUMENT_BYTES).decode("utf-8-sig"))
            for key in keys:
                table = table.get(key, {})
            table = {key.replace("-", "_"): value for key, value in table.items()}
        except (ValueError, OSError, AttributeError) as error:
            raise InputError(f"cannot read the settings in {name}: {error}") from None
        if table.get("share_memory"):
            raise InputError(
                f"{name} sets `share_memory`, and one repository cannot allow that for the others",
                "Remove it there, and set KERNELHONE_SHARE_MEMORY=true.",
            )
        for key in (key for key in ("skills", "replay") if isinstance(table.get(key), str)):
            table[key] = repo / Path(table[key]).expanduser()
        for key in (key for key in ("readable", "writable") if isinstance(table.get(key), list)):
            table[key] = [repo / Path(path).expanduser() if isinstance(path, str) else path for path in table[key]]
        return name, table
    return "", {}
