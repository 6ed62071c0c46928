"""Finds a model's GGUF file: on the disk, in a repository of GGUF files, or by converting safetensors."""

import fcntl
import hashlib
import os
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from treadle.base.config.folders import private_folder
from treadle.kernel.errors import ConfigError
from treadle.models.local.conversion import quantize, read_config, write_gguf
from treadle.models.local.source import gguf_among

Say = Callable[[str], None]
VERSION = "v1"
SECONDS_BETWEEN_REPORTS = 10


class Unavailable(ConfigError):
    """A repository that the hub did not hand over."""


def obtain(sources: Sequence[str], store: Path, say: Say) -> Path:
    """The model's GGUF file. One that has been fetched once loads without the network."""
    if (path := Path(sources[0])).is_absolute() and path.is_file():
        return path
    folders = {source: store / VERSION / _folder_name(source) for source in sources}
    if file := next(filter(None, map(_model_in, folders.values())), None):
        return file
    problems = []
    for source, folder in folders.items():
        try:
            return _make(source, folder, say)
        except Unavailable as error:
            problems.append(str(error))
    raise ConfigError(" ".join(problems))


def _folder_name(source: str) -> str:
    """The name under which a source is stored. A folder of safetensors is converted again once it has changed."""
    if not (path := Path(source)).is_absolute():
        return source.replace("/", "--")
    stamps = [(file, file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(path.iterdir()) if file.is_file()]
    return f"{path.name}-{hashlib.sha256(repr(stamps).encode()).hexdigest()[:12]}"


def _model_in(folder: Path) -> Path | None:
    """The GGUF file in a folder. Of a model in parts, the first, from which llama.cpp finds the others."""
    return min(folder.rglob("*.gguf"), default=None)


def _make(source: str, folder: Path, say: Say) -> Path:
    """Fetch or convert a model into a folder that appears whole. An interrupted download is kept for the next try."""
    with open(private_folder(folder.parent) / f"{folder.name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            draft = folder.with_name(f"{folder.name}.partial")
            files = Path(source) if Path(source).is_absolute() else _download(source, draft / "download", say)
            if _model_in(draft / "download"):
                files.rename(folder)
            else:
                _convert(files, private_folder(draft / "converted"), say).rename(folder)
            shutil.rmtree(draft)
    if not (file := _model_in(folder)):
        raise ConfigError(f"{folder} holds no model. Delete that folder, and it is made again.")
    return file


def _download(source: str, folder: Path, say: Say) -> Path:
    import huggingface_hub  # noqa: PLC0415
    from huggingface_hub.utils import disable_progress_bars  # noqa: PLC0415

    disable_progress_bars()
    repository, _, wanted = source.partition(":")
    with _asking_for(repository):
        listed = huggingface_hub.list_repo_files(repository)
    files = gguf_among(listed, wanted)
    if not files:
        if "config.json" not in listed or not any(name.endswith(".safetensors") for name in listed):
            raise ConfigError(f"{repository} has neither GGUF files nor a model in safetensors.")
        files = [name for name in listed if "/" not in name and name.endswith((".json", ".jinja", ".safetensors"))]
        with _asking_for(repository):
            huggingface_hub.hf_hub_download(repository, "config.json", local_dir=private_folder(folder))
        read_config(folder)  # refuses what cannot be converted before its weights are fetched
    with _asking_for(repository), _showing_growth(f"Downloading {repository}", private_folder(folder), say):
        huggingface_hub.snapshot_download(repository, allow_patterns=files, local_dir=folder)
    return folder


def _convert(files: Path, folder: Path, say: Say) -> Path:
    whole = folder.with_name("unquantized")
    try:
        with _showing_growth("Converting the model to GGUF", whole, say):
            write_gguf(files, whole)
        with _showing_growth("Quantizing it to 4 bits", folder, say):
            quantize(whole, folder / "model.gguf")
    finally:
        whole.unlink(missing_ok=True)
    return folder


@contextmanager
def _asking_for(repository: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client lets through the errors of whichever HTTP library it uses
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise Unavailable(f"{repository} could not be fetched from Hugging Face: {reason}.") from error


@contextmanager
def _showing_growth(activity: str, path: Path, say: Say) -> Iterator[None]:
    done = threading.Event()

    def report() -> None:
        while not done.wait(SECONDS_BETWEEN_REPORTS):
            say(f"{activity}: {_size(path) / 1e9:.1f} GB so far")

    say(f"{activity}. This happens once.")
    (worker := threading.Thread(target=report, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        worker.join()


def _size(path: Path) -> int:
    try:
        return sum(map(_size, path.iterdir())) if path.is_dir() else os.path.getsize(path)
    except FileNotFoundError:  # renamed meanwhile
        return 0
