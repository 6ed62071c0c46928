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


class Shape(Struct):
    """`config.json`."""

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


def read_shape(folder: Path) -> Shape:
    shape = _read(folder / "config.json", Shape)
    if shape.model_type not in ARCHITECTURES:
        raise ConfigError(f"Treadle converts {' and '.join(ARCHITECTURES)} models, not {shape.model_type}. {USE_GGUF}")
    if shape.rope.get("rope_type", shape.rope.get("type", "default")) != "default":
        raise ConfigError(f"Treadle cannot convert a model with scaled positions. {USE_GGUF}")
    return shape


def write_gguf(folder: Path, target: Path) -> None:
    """One tensor at a time, so that the model need not fit in memory."""
    shape = read_shape(folder)
    writer = gguf.GGUFWriter(target, shape.model_type)
    _describe(writer, shape)
    _add_vocabulary(writer, folder, shape.vocab_size)
    tensors = _tensors(folder, shape)
    for name, tensor in tensors.items():
        # llama.cpp computes with its vectors in full precision.
        kind, width = ("F32", 4) if len(tensor.shape) == 1 else (tensor.dtype, _width(tensor))
        size = int(numpy.prod(tensor.shape)) * width
        writer.add_tensor_info(name, tensor.shape, numpy.dtype(f"u{width}"), size, gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, tensor in tensors.items():
        writer.write_tensor_data(_values(name, tensor, shape))
    writer.close()


def quantize(source: Path, target: Path) -> None:
    """To Q4_0, which is the quickest to make, and has fast kernels on both x86 and Arm."""
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)):
        raise ConfigError(f"llama.cpp could not quantize the model. Check the free space in {target.parent}.")


def _describe(writer: Any, shape: Shape) -> None:
    writer.add_vocab_size(shape.vocab_size)
    writer.add_context_length(shape.max_position_embeddings)
    writer.add_block_count(shape.num_hidden_layers)
    writer.add_embedding_length(shape.hidden_size)
    writer.add_feed_forward_length(shape.intermediate_size)
    writer.add_head_count(shape.num_attention_heads)
    writer.add_head_count_kv(shape.num_key_value_heads or shape.num_attention_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_rope_dimension_count(shape.head_size)
    writer.add_rope_freq_base(shape.rope["rope_theta"])
    writer.add_layer_norm_rms_eps(shape.rms_norm_eps)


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


def _tensors(folder: Path, shape: Shape) -> dict[str, Any]:
    """By their names in GGUF."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[shape.model_type.upper()], shape.num_hidden_layers)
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


def _values(name: str, tensor: Any, shape: Shape) -> Any:
    values = tensor.mmap_bytes().view(f"u{_width(tensor)}").reshape(tensor.shape)
    if ".attn_q." in name or ".attn_k." in name:
        # Transformers rotates row i of a head with row i + half, and llama.cpp each row with its neighbour.
        order = numpy.arange(len(values)).reshape(-1, 2, shape.head_size // 2).transpose(0, 2, 1)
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
