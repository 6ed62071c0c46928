"""The engine's process: fetches the model if need be, loads it, and answers until its input ends."""

import codecs
import ctypes
import os
import re
import select
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import llama_cpp
import msgspec
import numpy
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from treadle.kernel.errors import ConfigError, ProviderError, TreadleError
from treadle.kernel.events import Preparing, TextDelta
from treadle.kernel.messages import Usage
from treadle.kernel.provider import ReplyEnd
from treadle.models.local.link import Done, EngineOptions, EngineReport, EngineRequest, Failed, Ready
from treadle.models.local.prompting import CALL_FORM, reply_grammar, transcript
from treadle.models.local.weights import obtain
from treadle.models.protocols.chat import function_tool

TEMPERATURE = 0.2
CANDIDATES = 40
"""How many of the likeliest tokens the grammar judges first. Judging all takes longer than the model does."""
BATCH = 128
"""Tokens of a prompt that are read between two looks for an interruption."""
MIN_REPLY_TOKENS = 64
SEAM = "\ufdd0"
"""A noncharacter, at which the prompt is tokenized apart."""


class ReplyGenerator:
    def __init__(self, file: Path, window: int) -> None:
        cores = _cores()
        try:
            self._llama = llama = llama_cpp.Llama(
                str(file), n_ctx=window, n_gpu_layers=-1, n_threads=cores, n_threads_batch=cores, verbose=False
            )
        except ValueError as error:
            raise ConfigError(f"llama.cpp cannot load {file}: it is no known GGUF model, or too big.") from error
        if not (template := llama.metadata.get("tokenizer.chat_template")):
            raise ConfigError(f"{file} has no chat template. Choose a model that is tuned for instructions.")
        self._window, self._random = window, numpy.random.default_rng()
        self._vocabulary = llama_cpp.llama_model_get_vocab(llama.model)
        self._template_has_tools = CALL_FORM in template
        self._format = Jinja2ChatFormatter(
            template, self._spelling(llama.token_eos()), self._spelling(llama.token_bos())
        )
        tokens = range(llama.n_vocab())
        controls = (self._spelling(t) for t in tokens if llama_cpp.llama_vocab_is_control(self._vocabulary, t))
        self._control = re.compile("|".join(map(re.escape, filter(None, controls))) or SEAM)

    def answer(self, ask: EngineRequest, interrupted: Callable[[], bool]) -> Iterator[TextDelta | Done]:
        prompt = self._prompt(ask)
        if (room := self._window - len(prompt)) < MIN_REPLY_TOKENS:
            raise ProviderError(f"The prompt has {len(prompt)} tokens, and the window {self._window}.", "overflow")
        cached = self._rewind(prompt)
        for start in range(cached, len(prompt), BATCH):
            if not interrupted():
                self._llama.eval(prompt[start : start + BATCH])
        decoder, written, finished = codecs.getincrementaldecoder("utf-8")("replace"), 0, False
        with self._grammar(ask) as grammar:
            while written < min(room, ask.max_output) and not interrupted():
                token = self._sample(grammar)
                written += 1
                if finished := llama_cpp.llama_vocab_is_eog(self._vocabulary, token):
                    break
                if text := decoder.decode(self._piece(token)):
                    yield TextDelta(text)
                self._llama.eval([token])
        yield Done(ReplyEnd("end_turn" if finished else "max_tokens", Usage(len(prompt), written, cached)))

    def _prompt(self, ask: EngineRequest) -> list[int]:
        """The prompt's tokens. A control token that is spelled out in a file or a message stays text."""
        messages = transcript(ask, template_has_tools=self._template_has_tools)
        for message in messages:
            message["content"] = self._control.sub(lambda found: SEAM.join(found[0]), message["content"])
        tools = [function_tool(tool) for tool in ask.tools if self._template_has_tools]
        try:
            text = self._format(messages=messages, tools=tools or None, enable_thinking=ask.thinking).prompt
        except Exception as error:  # a template is a program, and may raise anything
            raise ProviderError(f"The model's chat template failed: {error}") from error
        parts = (self._llama.tokenize(part.encode(), add_bos=False, special=True) for part in text.split(SEAM))
        return [token for part in parts for token in part]

    def _rewind(self, prompt: list[int]) -> int:
        """Keep what the last request shares with this one. The last token is always read again, for its scores."""
        llama = self._llama
        shared = llama.longest_token_prefix(llama.input_ids[: llama.n_tokens], prompt[:-1])
        memory = llama_cpp.llama_get_memory(llama.ctx)
        if not llama_cpp.llama_memory_seq_rm(memory, -1, shared, -1):  # a recurrent model cannot go back
            llama_cpp.llama_memory_clear(memory, True)
            shared = 0
        llama.n_tokens = shared
        return int(shared)

    @contextmanager
    def _grammar(self, ask: EngineRequest) -> Iterator[Any]:
        rules = reply_grammar(ask)
        if not (grammar := llama_cpp.llama_sampler_init_grammar(self._vocabulary, rules.encode(), b"root")):
            raise ProviderError("llama.cpp rejected the grammar for these tools.")
        try:
            yield grammar
        finally:
            llama_cpp.llama_sampler_free(grammar)

    def _sample(self, grammar: Any) -> int:
        scores = numpy.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._llama.ctx, -1), (self._llama.n_vocab(),))
        for tokens in (numpy.argpartition(scores, -CANDIDATES)[-CANDIDATES:], numpy.arange(len(scores))):
            if numpy.isfinite(allowed := _judged(grammar, tokens, scores[tokens])).any():
                break
        # The largest score under Gumbel noise is a draw from their softmax.
        token = int(tokens[numpy.argmax(allowed / TEMPERATURE + self._random.gumbel(size=len(tokens)))])
        llama_cpp.llama_sampler_accept(grammar, token)
        return token

    def _piece(self, token: int) -> bytes:
        buffer = ctypes.create_string_buffer(1024)
        size = llama_cpp.llama_token_to_piece(self._vocabulary, token, buffer, len(buffer), 0, True)
        return buffer.raw[:size]

    def _spelling(self, token: int) -> str:
        return self._piece(token).decode(errors="replace") if token >= 0 else ""


def _judged(grammar: Any, tokens: Any, scores: Any) -> Any:
    """The scores, with minus infinity for each token that the grammar forbids."""
    rows: Any = numpy.zeros(len(tokens), [("id", "i4"), ("logit", "f4"), ("p", "f4")])
    rows["id"], rows["logit"] = tokens, scores
    array = llama_cpp.llama_token_data_array(rows.ctypes.data_as(llama_cpp.llama_token_data_p), len(rows), -1, False)
    llama_cpp.llama_sampler_apply(grammar, ctypes.byref(array))
    return rows["logit"]


def _cores() -> int:
    """The number of real cores, beyond which llama.cpp slows down. A large machine shows each core twice."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(min(visible, 4), visible // 2)


def main() -> None:
    start = msgspec.json.decode(sys.argv[1], type=EngineOptions)
    try:
        file = obtain(start.sources, Path(start.store), lambda message: _send(Preparing(message)))
        generator = ReplyGenerator(file, start.window)
    except (TreadleError, OSError) as error:
        _send(Failed(str(error)))
        return
    _send(Ready())
    # Unbuffered, so that `select` sees an interruption that came right behind its request.
    with open(0, "rb", buffering=0) as requests:
        for line in filter(bytes.strip, requests):
            try:
                for report in generator.answer(msgspec.json.decode(line, type=EngineRequest), _interrupted):
                    _send(report)
            except ProviderError as error:
                _send(Failed(str(error), error.fault))


def _interrupted() -> bool:
    return bool(select.select([0], [], [], 0)[0])


def _send(report: EngineReport) -> None:
    # On a line of its own, whatever a library has left unfinished on the same pipe.
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode(report) + b"\n")
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
