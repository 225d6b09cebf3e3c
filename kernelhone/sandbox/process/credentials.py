"""Which variables a process may not inherit. It errs towards withholding, where `redaction` spares what it can."""

import re
from collections.abc import Mapping

# kernelhone's own, which no process of the workload inherits, isolated or not.
OWN_VARIABLES: tuple[str, ...] = (
    "OPENAI_API_KEY",
    "OPENAI_ADMIN_KEY",
    "OPENAI_BASE_URL",
    "LANGSMITH_API_KEY",
    "LANGCHAIN_API_KEY",
)
OWN_VARIABLES += ("GH_TOKEN", "GITHUB_TOKEN", "GH_ENTERPRISE_TOKEN", "GITHUB_ENTERPRISE_TOKEN", "GITEA_TOKEN")
_NAME = re.compile(
    r"(KEY|TOKEN|SECRETS?|PASS(WORD|WD|PHRASE)|CREDENTIALS?|CREDS|COOKIE)(_|\d|$)|(^|_)(AUTH\w*|PAT|PASS|DSN|JWT)(_|$)",
    re.IGNORECASE,
)
_VALUE = re.compile(
    r"://[^/\s]+@|PRIVATE KEY|^(sk-|gh[pousr]_|github_pat_|glpat-|xox\w-|AKIA|eyJ)[\w.-]{12}|^hf_\w{30}"
)
# Such a value is no secret, even under a name like `USE_TWO_PASS`.
_SWITCH = re.compile(r"\d{1,3}|true|false|on|off|yes|no", re.IGNORECASE)


def without_secrets(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environment.items()
        if _SWITCH.fullmatch(value) or not (_NAME.search(name) or _VALUE.search(value))
    }
