"""Writes a Llama-like model in safetensors as a GGUF file, and quantizes it."""

import ctypes
from pathlib import Path
from typing import Any, TypeVar

import gguf
import llama_cpp
import msgspec
import numpy
from gguf.utility import SafetensorsLocal
from msgspec import Struct

from treadle.kernel.errors import ConfigError

T = TypeVar("T")
ARCHITECTURES = ("llama", "smollm3")
USE_GGUF = "Choose a repository with GGUF files of this model."
SPLITTERS = {rb"\\p{N}{1,3}": "llama-bpe", b'"individual_digits":true': "smollm"}
"""llama.cpp's name for a pre-tokenizer, by what marks it in `tokenizer.json`."""


class ModelConfig(Struct):
    """A model's `config.json`."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    max_position_embeddings: int
    rms_norm_eps: float
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    rope_theta: float = 10_000
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> dict[str, Any]:
        return {"rope_theta": self.rope_theta} | (self.rope_scaling or {}) | (self.rope_parameters or {})


class _Added(Struct):
    id: int
    content: str
    special: bool


class _Pieces(Struct):
    vocab: dict[str, int]


class _Tokenizer(Struct):
    model: _Pieces
    pre_tokenizer: Any
    added_tokens: list[_Added] = []


def read_config(folder: Path) -> ModelConfig:
    config = _read(folder / "config.json", ModelConfig)
    if config.model_type not in ARCHITECTURES:
        raise ConfigError(f"Treadle converts {' and '.join(ARCHITECTURES)} models, not {config.model_type}. {USE_GGUF}")
    if config.rope.get("rope_type", config.rope.get("type", "default")) != "default":
        raise ConfigError(f"Treadle cannot convert a model with scaled positions. {USE_GGUF}")
    return config


def write_gguf(folder: Path, target: Path) -> None:
    """Convert the model one tensor at a time, so that the model need not fit in memory."""
    config = read_config(folder)
    writer = gguf.GGUFWriter(target, config.model_type)
    _describe(writer, config)
    _add_vocabulary(writer, folder, config.vocab_size)
    tensors = _tensors(folder, config)
    for name, tensor in tensors.items():
        # llama.cpp computes with its vectors in full precision.
        kind, width = ("F32", 4) if len(tensor.shape) == 1 else (tensor.dtype, _width(tensor))
        size = int(numpy.prod(tensor.shape)) * width
        writer.add_tensor_info(name, tensor.shape, numpy.dtype(f"u{width}"), size, gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, tensor in tensors.items():
        writer.write_tensor_data(_values(name, tensor, config))
    writer.close()


def quantize(source: Path, target: Path) -> None:
    """Quantize to Q4_0, which is the quickest to make, and has fast kernels on both x86 and Arm."""
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)):
        raise ConfigError(f"llama.cpp could not quantize the model. Check the free space in {target.parent}.")


def _describe(writer: Any, config: ModelConfig) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads or config.num_attention_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_rope_dimension_count(config.head_size)
    writer.add_rope_freq_base(config.rope["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _add_vocabulary(writer: Any, folder: Path, size: int) -> None:
    tokenizer = _read(folder / "tokenizer.json", _Tokenizer)
    described = msgspec.json.encode(tokenizer.pre_tokenizer)
    if not (splitter := next((name for mark, name in SPLITTERS.items() if mark in described), None)):
        raise ConfigError(f"Treadle does not know this model's tokenizer. {USE_GGUF}")
    kinds = gguf.TokenType
    known = {id: (text, kinds.NORMAL) for text, id in tokenizer.model.vocab.items()}
    known |= {t.id: (t.content, kinds.CONTROL if t.special else kinds.USER_DEFINED) for t in tokenizer.added_tokens}
    tokens = [known.get(id, (f"[unused {id}]", kinds.UNUSED)) for id in range(size)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def _tensors(folder: Path, config: ModelConfig) -> dict[str, Any]:
    """The model's tensors, by their names in GGUF."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    tensors = {}
    for file in sorted(folder.glob("model*.safetensors")):
        try:
            found = SafetensorsLocal(file).tensors
        except ValueError as error:
            raise ConfigError(f"{file} is damaged: {error}") from error
        for name, tensor in found.items():
            known = names.get_name(name, try_suffixes=(".weight", ".bias"))
            if not known or tensor.dtype not in ("BF16", "F16", "F32"):
                raise ConfigError(f"Treadle cannot convert the {tensor.dtype} tensor {name}. {USE_GGUF}")
            tensors[known] = tensor
    if not tensors:
        raise ConfigError(f"{folder} has no model*.safetensors.")
    return tensors


def _values(name: str, tensor: Any, config: ModelConfig) -> Any:
    values = tensor.mmap_bytes().view(f"u{_width(tensor)}").reshape(tensor.shape)
    if ".attn_q." in name or ".attn_k." in name:
        # Transformers rotates row i of a head with row i + half, and llama.cpp each row with its neighbour.
        order = numpy.arange(len(values)).reshape(-1, 2, config.head_size // 2).transpose(0, 2, 1)
        values = values[order.ravel()]
    if values.ndim == 1:
        return gguf.dequantize(values.view("u1"), gguf.GGMLQuantizationType[tensor.dtype])
    return values


def _width(tensor: Any) -> int:
    return 4 if tensor.dtype == "F32" else 2


def _read(file: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(file.read_bytes(), type=kind)
    except (OSError, msgspec.DecodeError) as error:
        raise ConfigError(
            f"Treadle cannot convert this model, because of its {file.name}: {error}. {USE_GGUF}"
        ) from error
