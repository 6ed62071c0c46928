"""Lets Harbor run Treadle on benchmarks such as Terminal-Bench. It needs the `harbor` package."""

import shlex
from pathlib import Path
from typing import Any

from harbor.agents.capabilities import AgentCapabilities
from harbor.agents.installed.base import BaseInstalledAgent
from harbor.environments.base import BaseEnvironment
from harbor.models.agent.context import AgentContext

from treadle import Transcript
from treadle.frontends.export import export
from treadle.models.endpoint import provider_variables

ON_PATH = 'export PATH="$HOME/.local/bin:$PATH"'
# The container is the sandbox. Exit codes 3 and 4 are results for the verifier to judge, and not failures to run.
RUN = """{on_path}
printf %s "$TASK" | treadle exec --sandbox off --approval never --model {model} >{logs}/treadle.txt 2>&1
code=$?
chmod -R a+rX {logs}/treadle
case $code in 0|3|4) ;; *) tail {logs}/treadle.txt; exit $code ;; esac"""


class Treadle(BaseInstalledAgent):  # type: ignore[misc]
    """Treadle as an agent of Harbor. `wheel` is the path of the wheel to install in each container."""

    capabilities = AgentCapabilities(atif=True)

    def __init__(self, *args: Any, wheel: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._wheel = wheel

    @staticmethod
    def name() -> str:
        return "treadle"

    def get_version_command(self) -> str:
        return f"{ON_PATH}; treadle --version | cut -d' ' -f2"

    async def install(self, environment: BaseEnvironment) -> None:
        if not self._wheel:
            raise ValueError("Build Treadle's wheel with `uv build --wheel`, and add: --ak wheel=PATH")
        await self.ensure_system_dependencies(environment, ("curl", "git"))
        await environment.upload_file(self._wheel, wheel := f"/installed-agent/{Path(self._wheel).name}")
        get_uv = "command -v uv || curl -LsSf https://astral.sh/uv/install.sh | sh"
        await self.exec_as_agent(environment, f"{ON_PATH}; {get_uv}; uv tool install -p 3.13 {shlex.quote(wheel)}")

    async def run(self, instruction: str, environment: BaseEnvironment, context: AgentContext) -> None:
        if not self.model_name:
            raise ValueError("Name a model, as in: --model PROVIDER/MODEL")
        logs, provider = self.environment_logs_dir, self.model_name.partition("/")[0]
        env = {name: value for name in provider_variables(provider) if (value := self._get_env(name))}
        env |= {"TASK": self.render_instruction(instruction), "TREADLE_HOME": f"{logs}/treadle"}
        command = RUN.format(on_path=ON_PATH, model=shlex.quote(self.model_name), logs=shlex.quote(str(logs)))
        await self.exec_as_agent(environment, command, env=env)

    def populate_context_post_run(self, context: AgentContext) -> None:
        if journal := next(self.logs_dir.glob("treadle/threads/*/*.jsonl"), None):
            (self.logs_dir / "trajectory.json").write_text(export(journal, "atif"), "utf-8")
            usage = Transcript(journal).usage
            context.n_input_tokens, context.n_output_tokens = usage.input_tokens, usage.output_tokens
            context.n_cache_tokens, context.cost_usd = usage.cached_tokens, usage.cost
