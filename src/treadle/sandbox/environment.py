"""The variables that a command gets."""

import os
from fnmatch import fnmatchcase
from functools import lru_cache

from treadle.base.config.settings import Settings
from treadle.base.secrets import is_secret_variable

_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "npm_config_proxy", "npm_config_https_proxy")
_is_secret = lru_cache(maxsize=1024)(is_secret_variable)


def scrubbed(settings: Settings, *, confined: bool) -> dict[str, str]:
    """Treadle's own environment, without keys and whatever else looks secret, except for `pass_env`."""
    holders = [*settings.providers.values(), settings.web_search]
    keys = {holder.api_key_env for holder in holders if holder}
    passed = settings.pass_env if confined else (*settings.pass_env, "SSH_AUTH_SOCK")
    return {
        name: value
        for name, value in os.environ.items()
        if not (name in keys or _is_secret(name, value)) or any(fnmatchcase(name, pattern) for pattern in passed)
    }


def moved(environment: dict[str, str], original: str, copy: str) -> dict[str, str]:
    """The search paths, pointing into a copy. An active virtual environment would otherwise test the original."""

    def twin(path: str) -> str:
        there = copy + path.removeprefix(original)
        return there if f"{path}/".startswith(f"{original}/") and os.path.exists(there) else path

    names = environment.keys() & {"PATH", "PYTHONPATH", "NODE_PATH", "VIRTUAL_ENV", "UV_PROJECT_ENVIRONMENT"}
    return {name: os.pathsep.join(map(twin, environment[name].split(os.pathsep))) for name in names}


def through_proxy(address: str) -> dict[str, str]:
    chosen = dict.fromkeys(_PROXY_VARIABLES, f"http://{address}") | {"NO_PROXY": "localhost,127.0.0.1,::1,0.0.0.0"}
    return chosen | {name.lower(): value for name, value in chosen.items()}


def with_git_config(environment: dict[str, str], config: dict[str, str]) -> dict[str, str]:
    """Add to the settings that git reads from variables."""
    count = int(given) if (given := environment.get("GIT_CONFIG_COUNT", "")).isdecimal() else 0
    for number, (key, value) in enumerate(config.items(), count):
        environment |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return environment | {"GIT_CONFIG_COUNT": str(count + len(config))}
