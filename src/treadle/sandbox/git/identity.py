"""The user's keys and saved logins. Treadle runs the programs that use them, so that no command can read one."""

import os
import re
import shlex
import subprocess
from base64 import b64encode
from collections.abc import Sequence
from urllib.parse import unquote, urlsplit

from treadle.base.git import trusted_path
from treadle.base.secret_files import PLACEHOLDER, password_in
from treadle.sandbox.runner.git_client import INLINE

_NEEDED = r"(gpg|credential|http)\..*|core\.sshcommand|user\.signingkey"
_SSH_OPTION = (
    r" -[ilp] ?[\w~/.@-]+| -F /dev/null| -o ?(Identit\w+=[\w~/.-]+|Strict\w+=[\w-]+|UserKnownHostsFile=/dev/null)"
)
_HARMLESS = {
    r"user\.signingkey|gpg\.(format|ssh\.\w+file)|credential\.(.*\.)?(username|usehttppath)": ".*",
    r"http\.(.*\.)?extraheader": "(?i)authorization:.*",
    r"credential\.(.*\.)?helper": r"[\w-]*|store --file[= ][\w~/.-]+|cache --timeout[= ]\d+",
    r"core\.sshcommand": f"ssh({_SSH_OPTION})*",
}
"""What is taken from the repository's own config, which a command may have written as it made the repository."""
_SSH_ARGUMENTS = (
    r"(?:-o ?[^\n]+\n|-o\n[^\n]+\n|(-[46])\n|-p\n(\d{1,5})\n|--\n)*((?:\w[\w.+-]*@)?([\w:][\w.:-]*))\n"
    r"(git-(?:upload-pack|receive-pack|upload-archive) '[^'\n-][^'\n]*'"
    r"|git-lfs-(?:authenticate|transfer) [\w~/][\w~/.+-]* (?:up|down)load)"
)


class Identity:
    """The settings by which the user's git signs and logs in, as they are now."""

    def __init__(self, workspace: str, writable: Sequence[str], configs: Sequence[str] = ()) -> None:
        """`configs` are the real texts of those that have stand-ins."""
        self._urls: list[str] = re.findall(r"https?://[^/\s]+@[^\s\"]+", "\n".join(configs))
        # No program may ask for a passphrase on Treadle's terminal.
        given = {name: value for name, value in os.environ.items() if name != "GPG_TTY"}
        self.env = given | {"PATH": trusted_path(writable), "GIT_TERMINAL_PROMPT": "0"}
        self.settings: list[tuple[str, str]] = []
        self.ignored: list[str] = []
        said = self.git("-C", workspace, "config", "-z", "--list", "--show-scope").split("\0")
        for scope, (key, _, value) in zip(said[::2], (entry.partition("\n") for entry in said[1::2]), strict=False):
            harmless = any(re.fullmatch(k, key) and re.fullmatch(v, value) for k, v in _HARMLESS.items())
            if re.fullmatch(_NEEDED, key) and (harmless or scope not in ("local", "worktree")):
                self.settings.append((key, value))
            elif re.fullmatch(_NEEDED, key) and key.endswith(("program", "helper", "command")):
                self.ignored.append(key)
        self.has_helper = any(key.endswith(".helper") for key, _ in self.settings)
        self.env |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"} | config_variables(self.settings)

    def value(self, *keys: str) -> str:
        return next((value for key, value in reversed(self.settings) if key in keys), "")

    def signer(self, kind: str, words: Sequence[str]) -> list[str] | None:
        """The program for `words`, if they are how git signs or verifies. A file that git has made is `INLINE`."""
        named = (self.value(key) for key in ("user.signingkey", "gpg.ssh.allowedsignersfile", "gpg.ssh.revocationfile"))
        file = "|".join(re.escape(os.path.expanduser(path)) for path in (INLINE, *named) if path)
        shape = {
            "ssh": rf"-Y\nsign\n-n\ngit\n-f\n({file})\n(-U\n)?@"
            rf"|-Y\n(verify|find-principals|check-novalidate)(\n(-n\ngit|-[fsr]\n({file})|-I\n.*|-Overify-time=\d+|))+",
        }.get(kind, r"--status-fd=2\n-bsau\n.+|(--keyid-format=long\n)?--status-fd=1\n--verify\n@\n-")
        program = self.value(f"gpg.{kind}.program", "gpg.program" if kind == "openpgp" else "")
        usual = {"ssh": "ssh-keygen", "x509": "gpgsm"}.get(kind, "gpg")
        return [os.path.expanduser(program) or usual] if re.fullmatch(shape, "\n".join(words)) else None

    def ssh(self, words: Sequence[str]) -> tuple[list[str], str, int] | None:
        """The command for `words`, with its host and port, if they are how git reaches a repository."""
        if not (found := re.fullmatch(_SSH_ARGUMENTS, "\n".join(words))):
            return None
        family, port, destination, host, service = found.groups()
        program = self.env.get("GIT_SSH_COMMAND") or self.value("core.sshcommand")
        program = program or shlex.quote(self.env.get("GIT_SSH", "ssh"))
        options = ["-a", "-o", "SendEnv=GIT_PROTOCOL", *filter(None, [family, port and f"-p{port}"])]
        return ["/bin/sh", "-c", f'exec {program} "$@"', "ssh", *options, destination, service], host, int(port or 22)

    def login(self, url: str) -> str:
        """The `Authorization` for `url`, if any: from a URL or a header in a config, or from a credential helper."""
        name, _, header = self.http_settings(url).get("http.extraheader", "").partition(":")
        starts = {real.replace(password_in(real), PLACEHOLDER, 1).rstrip("/"): real for real in self._urls}
        if fitting := [start for start in starts if f"{url}/".startswith((f"{start}/", f"{start}.git/"))]:
            parts = urlsplit(starts[max(fitting, key=len)])
            login = unquote(f"{parts.username}:{parts.password or ''}")
        elif name.lower() == "authorization":
            return header.strip()
        else:
            fill = ("-c", "credential.interactive=false", "credential", "fill")
            said = self.git(*fill, input=f"url={url}\n") if self.has_helper else ""
            login = ":".join(re.findall("(?m)^(?:username|password)=(.*)", said))
        return login and f"Basic {b64encode(os.fsencode(login)).decode()}"

    def http_settings(self, url: str) -> dict[str, str]:
        return dict(
            each.partition("\n")[::2] for each in self.git("config", "-z", "--get-urlmatch", "http", url).split("\0")
        )

    def git(self, *words: str, input: str = "") -> str:
        argv, data = ["git", *words], os.fsencode(input)
        done = subprocess.run(argv, input=data, capture_output=True, cwd="/", env=self.env, start_new_session=True)
        return os.fsdecode(done.stdout)


def config_variables(settings: Sequence[tuple[str, str]], first: int = 0) -> dict[str, str]:
    """The variables from which git reads `settings`, after the `first` that it has already."""
    variables = {"GIT_CONFIG_COUNT": str(first + len(settings))}
    for number, (key, value) in enumerate(settings, first):
        variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return variables
