"""What counts as a key or a token, by its name or its look."""

import re
from collections.abc import Mapping

# Beside the home folder itself.
FOLDERS = ("/run/secrets", "/run/credentials", "/run/user", "/etc/ssh", "/etc/ssl/private", "/etc/shadow")
# Left out of an isolated workspace. A repository may be the home folder itself.
FILES = (".env", ".env.local", ".envrc", ".netrc", ".pypirc", ".npmrc", ".git-credentials", ".ssh", ".aws", ".gnupg")
_NAME = re.compile(
    r"(KEY|TOKEN|SECRETS?|PASS(WORD|WD|PHRASE)|CREDENTIALS?|CREDS|COOKIE)(_|\d|$)|(^|_)(AUTH\w*|PAT|PASS|DSN|JWT)(_|$)",
    re.IGNORECASE,
)
_VALUE = re.compile(
    r"://[^/\s]+@|PRIVATE KEY|^(sk-|gh[pousr]_|github_pat_|glpat-|xox\w-|AKIA|eyJ)[\w.-]{12}|^hf_\w{30}"
)


def without_secrets(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not (_NAME.search(name) or _VALUE.search(value))}
