import importlib.util

import pytest

from treadle import ConfigError
from treadle.models.local.source import gguf_among, sources_of


def test_the_short_name_has_a_second_repository_to_fall_back_on(tmp_path):
    assert sources_of("SmolLM3", tmp_path) == ("ggml-org/SmolLM3-3B-GGUF", "HuggingFaceTB/SmolLM3-3B")


def test_a_folder_in_the_project_does_not_stand_in_for_a_repository(project):
    project.write("owner/name/config.json", "{}")

    assert sources_of("owner/name", project.root) == ("owner/name",)
    assert sources_of("./owner/name", project.root) == (str(project.root.resolve() / "owner/name"),)


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("gone.gguf", "no model at"), ("~/gone", "no model at"), ("smol", "local/OWNER/NAME"), ("a/../b", "no local")],
)
def test_a_wrong_name_says_what_to_write(project, name, complaint):
    with pytest.raises(ConfigError, match=complaint):
        project.agent().models.resolve(f"local/{name}")


@pytest.mark.parametrize(
    ("files", "wanted", "taken"),
    [
        (["m-F16.gguf", "m-Q4_K_M.gguf", "m-Q8_0.gguf", "README.md"], "", ["m-Q4_K_M.gguf"]),
        (["m-Q4_K_M.gguf", "m-Q8_0.gguf"], "q8_0", ["m-Q8_0.gguf"]),
        (["mmproj-Q4_0.gguf", "model-F16.gguf"], "", ["model-F16.gguf"]),
        (["q4_0-00001-of-00002.gguf", "q4_0-00002-of-00002.gguf"], "", slice(None)),
        (["model.safetensors"], "", []),
    ],
)
def test_one_model_is_taken_from_a_repository(files, wanted, taken):
    assert gguf_among(files, wanted) == (files[taken] if isinstance(taken, slice) else taken)


def test_a_missing_quantization_lists_those_there_are():
    with pytest.raises(ConfigError, match=r"m-Q8_0\.gguf"):
        gguf_among(["m-Q8_0.gguf"], "Q2")


def test_a_download_is_never_chosen_for_the_user(project):
    assert not [name for name in project.agent().models.usable() if name.startswith("local/")]


def test_the_users_own_provider_may_be_called_local(project, bare_server):
    bare_server.replies("hello")
    own = {"local": {"base_url": f"{bare_server.root}/v1", "models": {"m": {"context_window": 32768}}}}

    assert project.agent(model="local/m", providers=own).thread().run("hi").text == "hello"


@pytest.mark.skipif(bool(importlib.util.find_spec("llama_cpp")), reason="the `local` extra is installed")
def test_without_the_extra_the_error_says_how_to_install_it(project):
    finished = project.treadle("exec", "--model", "local", "hi")

    assert finished.returncode == 2
    assert "pip install '.[local]'" in finished.stderr
