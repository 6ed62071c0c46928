"""The variables that a setting mentions, as `${NAME}`, `${env:NAME}` or `${NAME:-default}`."""

import re
from collections.abc import Collection, Mapping

from treadle.kernel.errors import ConfigError

VARIABLE = r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}"


def filled(text: str, variables: Mapping[str, str], keep: Collection[str] = ()) -> str:
    """The text with each variable's value in its place. One that is not set is an error, unless it is to be kept."""

    def value(match: re.Match[str]) -> str:
        name, default = match.groups()
        if name in variables or default is not None:
            return variables.get(name) or default or ""
        if name in keep:
            return match[0]
        raise ConfigError(f"Its settings use ${{{name}}}, which is not set.")

    return re.sub(VARIABLE, value, text)
