"""What the name of a `local/` model means."""

import os
import re
from pathlib import Path

from treadle.kernel.errors import ConfigError
from treadle.models.local import DEFAULT_MODEL, NAME

SHORT_NAMES = {"smollm3": ("ggml-org/SmolLM3-3B-GGUF", "HuggingFaceTB/SmolLM3-3B")}
"""Repositories with the same model, the smaller download first."""


def sources_of(model: str, cwd: Path) -> tuple[str, ...]:
    """One absolute path, or the repositories to try, each as `OWNER/NAME` or `OWNER/NAME:PART_OF_A_FILE_NAME`.

    A path must look like one, so that a folder in the project cannot stand in for a repository.
    """
    if repositories := SHORT_NAMES.get(model.lower()):
        return repositories
    if model.startswith(("/", "~", ".")) or (model.lower().endswith(".gguf") and ":" not in model):
        if not (path := cwd / os.path.expanduser(model)).exists():
            raise ConfigError(f"There is no model at {path}.")
        return (str(path.resolve()),)
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(:[\w./-]+)?", model):
        raise ConfigError(
            f"`{model}` is no local model. Use {NAME}/{DEFAULT_MODEL}, {NAME}/OWNER/NAME for one on Hugging Face, "
            f"or {NAME}/./PATH for a GGUF file or a folder of safetensors."
        )
    return (model,)


def gguf_among(files: list[str], wanted: str = "") -> list[str]:
    """The parts of the one model to take from a repository: the `wanted` one, or else a good 4-bit one."""
    models = sorted(name for name in files if name.endswith(".gguf") and "mmproj" not in name.lower())
    for part in (wanted.lower(),) if wanted else ("q4_k_m", "q4_0", "q4", "q5", "q6", "q8", ""):
        if found := [name for name in models if part in name.lower()]:
            return [name for name in found if _whole(name) == _whole(min(found, key=len))]
    if wanted:
        raise ConfigError(f"No GGUF file there has `{wanted}` in its name. It has: {', '.join(models) or 'none'}.")
    return []


def _whole(name: str) -> str:
    return re.sub(r"-\d{5}-of-\d{5}", "", name)
