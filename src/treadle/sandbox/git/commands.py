"""Sends each command's git to Treadle for what it cannot do in the sandbox."""

import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from socket import socket
from subprocess import TimeoutExpired

from treadle.base.access import Access, CallResources
from treadle.base.config.folders import private_folder
from treadle.base.git import run_git
from treadle.base.secret_files import is_git_config
from treadle.sandbox.git.changes import ProtectedChanges
from treadle.sandbox.git.identity import Identity, config_variables
from treadle.sandbox.network.command_network import CommandNetwork
from treadle.sandbox.pool import PolicyInstance
from treadle.sandbox.process import Env, Process
from treadle.sandbox.runner.git_client import ORIGIN
from treadle.sandbox.runner.rules import WRITE, within
from treadle.sandbox.runner_client import runner_command

_SIGNERS = ("openpgp", "ssh", "x509")


class SandboxGit:
    """One sandbox's part in git. Its programs and config files are in `scratch`, where commands can only read them."""

    def __init__(self, scratch: str, workspace: str, marks: Path) -> None:
        self._scratch, self._workspace, self._marks = scratch, workspace, marks
        self._client = shlex.join(runner_command("git_client"))

    def serve(
        self, process: Process, network: CommandNetwork, instance: PolicyInstance, resources: CallResources, env: Env
    ) -> dict[str, str]:
        """Answer for a command that is about to start with `env`, and return the variables to add to that."""
        access, rules = process.access, instance.rules
        configs = [os.fsdecode(file.data) for path, file in instance.found.settings.items() if is_git_config(path)]
        identity = partial(Identity, self._workspace, [self._workspace, *rules.having(WRITE)], configs)
        network.serve_git = lambda client: _serve(client, network, access, identity())
        if access.git:
            changes = ProtectedChanges(instance, self._workspace, self._marks, process.blocked)
            network.change_protected = changes.make
            process.at_close.callback(changes.finish)
            resources.checks[changes] = changes.take_news
        metadata = [folder for folders in instance.repositories.values() for folder in folders]
        settings = [*instance.git_config.items(), *self._settings(metadata, access.git)]
        added = config_variables(settings, int(given) if (given := env.get("GIT_CONFIG_COUNT", "")).isdecimal() else 0)
        added |= {"GIT_SSH_COMMAND": f"{self._client} shell", "GIT_SSH_VARIANT": "ssh"}
        # An install would have husky write hooks, and fail. Its hooks heed the variable too, so a commit lacks it.
        return added | (self._gateway if access.git else {"HUSKY": "0"})

    def remote_url(self, folder: Path, remote: Sequence[str], push: bool) -> str:
        """The URL that git would use in `folder`, for the `remote` or else the default one. Empty if it cannot say."""
        asks = ("remote", "get-url", "--push") if push and remote else ("ls-remote", "--get-url")
        with suppress(OSError, ValueError, TimeoutExpired):
            said = run_git(*asks, "--", *remote, cwd=folder, writable=[Path(self._workspace)], timeout=5).stdout
            return os.fsdecode(said).strip() or "".join(remote)
        return ""

    def _settings(self, metadata: list[str], granted: bool) -> list[tuple[str, str]]:
        settings = [("credential.helper", f"!{self._client} credential")]
        for folder in (self._workspace, *metadata):
            settings += _only_in(folder, f"{self._folder}/signed")
        if granted:  # What git leaves running would be stopped halfway.
            return [*settings, ("gc.autoDetach", "false"), ("maintenance.autoDetach", "false")]
        for folder in filter(lambda folder: os.path.isdir(f"{folder}/lfs"), metadata):
            settings += _only_in(folder, f"{self._folder}/read-only")
        for folder in (f"{self._scratch}/tmp", *([] if within(self._workspace, "/tmp") else ["/tmp"])):
            settings += _only_in(folder, f"{self._folder}/temporary")
        return settings

    @cached_property
    def _folder(self) -> Path:
        folder = private_folder(Path(self._scratch, f"git-{os.urandom(4).hex()}"))
        for kind in _SIGNERS:
            _write_program(folder / kind, f'exec {self._client} {kind} "$@"')
        (folder / "signed").write_text("".join(f'[gpg "{kind}"]\nprogram = "{folder}/{kind}"\n' for kind in _SIGNERS))
        # To compare a large file, LFS stores a copy of it.
        (folder / "read-only").write_text(f'[lfs]\nstorage = "{self._scratch}/tmp/lfs"\n')
        # The repositories that a test suite makes get no signature of the user's.
        (folder / "temporary").write_text("[commit]\ngpgSign = false\n[tag]\ngpgSign = false\n")
        return folder

    @cached_property
    def _gateway(self) -> dict[str, str]:
        """Git's own programs, of which those for HTTP go through Treadle to a host for which the user has a login."""
        try:
            real = Path(Identity(self._workspace, [self._workspace]).git("--exec-path").strip())
        except FileNotFoundError:  # there is no git
            return {}
        folder = private_folder(self._folder / os.urandom(4).hex())
        for program in real.iterdir():
            if program.name in ("git-remote-http", "git-remote-https"):
                reroute = f'{self._client} login "$2" </dev/null && set -- "$1" "{ORIGIN}$2"'
                _write_program(folder / program.name, f'{reroute}\nexec {shlex.quote(str(program))} "$@"')
            else:
                (folder / program.name).symlink_to(program)
        return {"GIT_EXEC_PATH": str(folder)}


def _serve(client: socket, network: CommandNetwork, access: Access, identity: Identity) -> None:
    from treadle.sandbox.git.service import GitService

    GitService(client, network, access, identity)


def _only_in(folder: str, config: str) -> list[tuple[str, str]]:
    pattern = re.sub(r"[\\*?[]", r"\\\g<0>", folder).replace("\n", "?")
    return [(f"includeIf.gitdir:{pattern}{end}.path", config) for end in ("", "/")]


def _write_program(path: Path, script: str) -> None:
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o700)
