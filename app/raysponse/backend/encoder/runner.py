"""Loads an embedder or a reranker, and runs its forward pass."""

import hashlib
import inspect
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, normalizers

from raysponse.backend.encoder.onednn import linear_layers, suits_onednn, use_onednn
from raysponse.backend.encoder.pooling import Pooler
from raysponse.backend.load import choose_device, choose_dtype
from raysponse.backend.model.checks import check_fit
from raysponse.core.encoding import EncoderInfo, EncoderTask, Floats, Row
from raysponse.core.engine_options import EngineOptions, usable_cores
from raysponse.core.errors import StartupError
from raysponse.core.source.encoder import EncoderSpec, read_encoder
from raysponse.core.source.model_source import ModelSource

STEP_TOKENS = {"cpu": 1024, "cuda": 16_384}  # On a CPU, a larger pass's activations no longer fit in the cache.


class TorchEncoder:
    """transformers' own model, on batches that are padded on the right."""

    def __init__(self, source: ModelSource, task: EncoderTask, options: EngineOptions) -> None:
        spec = read_encoder(source, task)
        self._device = choose_device(options)
        self._threads = options.threads or usable_cores()
        self._model = _load_model(source, task, self._device, options)
        self._pooler = Pooler(spec, self._device) if task == "embed" else None
        tokenizer = transformers.AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False)
        self._pad_token = getattr(self._model.config, "pad_token_id", None) or 0
        takes_types = "token_type_ids" in inspect.signature(self._model.forward).parameters
        self._has_segments = takes_types and "token_type_ids" in tokenizer.model_input_names

        self.step_tokens = options.step_tokens or STEP_TOKENS[self._device.type]
        # A decoder scores the last token that is not padding, and can't tell padding from the same token in a text.
        self.may_pad = task == "embed" or not hasattr(self._model, "score")
        self.info = EncoderInfo(
            task,
            _fingerprint(source, spec),
            min(spec.context_tokens, _positions(self._model), options.context_tokens or spec.context_tokens),
            self.forward([Row([1])]).shape[1],
            self._model.get_input_embeddings().num_embeddings,
            spec.prompts,
            _tokenizer_json(tokenizer.backend_tokenizer, spec),
        )

    @torch.inference_mode()
    def forward(self, rows: Sequence[Row]) -> Floats:
        if torch.get_num_threads() != self._threads:  # Each calling thread has its own number.
            torch.set_num_threads(self._threads)
        width = max(len(row.tokens) for row in rows)
        tokens = np.full((len(rows), width), self._pad_token)
        for padded, row in zip(tokens, rows, strict=True):
            padded[: len(row.tokens)] = row.tokens
        lengths = self._tensor([len(row.tokens) for row in rows])
        positions = torch.arange(width, device=self._device)
        inputs = {"input_ids": self._tensor(tokens), "attention_mask": (positions < lengths[:, None]).long()}
        if self._has_segments:
            starts = self._tensor([row.second_segment or width for row in rows])
            inputs["token_type_ids"] = (positions >= starts[:, None]).long()

        outputs = self._model(**inputs)[0]
        if self._pooler:
            outputs = self._pooler(outputs, lengths, self._tensor([row.prompt_tokens for row in rows]))
        result: Floats = outputs.float().cpu().numpy()
        return result

    def _tensor(self, values: Any) -> torch.Tensor:
        return torch.as_tensor(values, dtype=torch.long, device=self._device)


def weight_bytes(source: ModelSource, task: EncoderTask, options: EngineOptions) -> int:
    """In memory. It reads no weights."""
    with _loading(source), torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
        device = torch.device("cuda" if options.device == "cuda" else "cpu")
        dtype = _dtype(config, device, options)
        model = _auto_class(config, task).from_config(config, trust_remote_code=False)
    copied = sum(layer.weight.numel() for layer in linear_layers(model)) if suits_onednn(device, dtype) else 0
    return int((model.num_parameters() + copied) * dtype.itemsize)


@contextmanager
def _loading(source: ModelSource) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers raises many kinds.
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(
            f"transformers can't load {source.folder}, and a model's own code never runs: {cause}"
        ) from error


def _load_model(source: ModelSource, task: EncoderTask, device: torch.device, options: EngineOptions) -> Any:
    check_fit(weight_bytes(source, task, options), device)
    with _loading(source):
        config = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
        config.use_cache = False
        model, report = _auto_class(config, task).from_pretrained(
            source.folder,
            config=config,
            dtype=_dtype(config, device, options),
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    # transformers would make missing weights up. An embedder doesn't use BERT's pooler.
    missing = [name for name in report["missing_keys"] if task == "rerank" or not name.startswith("pooler.")]
    if missing:
        raise StartupError(f"The weights in {source.folder} lack {min(missing)}.")
    if suits_onednn(device, model.dtype):
        use_onednn(model)
    return model.eval().to(device)


def _auto_class(config: transformers.PreTrainedConfig, task: EncoderTask) -> Any:
    if task == "rerank":
        return transformers.AutoModelForSequenceClassification
    has_encoder_class = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING  # As T5 has, without its decoder.
    return transformers.AutoModelForTextEncoding if has_encoder_class else transformers.AutoModel


def _dtype(config: transformers.PreTrainedConfig, device: torch.device, options: EngineOptions) -> torch.dtype:
    """Weights in float32 stay so by default, since stored vectors are compared with those of any later replica."""
    if options.dtype == "auto" and config.dtype in (None, torch.float32):
        return torch.float32
    return choose_dtype(config, device, options)


def _positions(model: Any) -> int:
    """The most tokens that its table of positions allows. RoBERTa's begin after the padding token's."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if not isinstance(table, torch.nn.Embedding):
        return 1 << 30
    return table.num_embeddings - (0 if table.padding_idx is None else table.padding_idx + 1)


def _tokenizer_json(tokenizer: Tokenizer, spec: EncoderSpec) -> str:
    if spec.lowercases:
        own_steps = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own_steps])
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return str(tokenizer.to_str())


def _fingerprint(source: ModelSource, spec: EncoderSpec) -> str:
    """Vector stores record it, so it must never depend on a path, a commit or a library's version."""
    stages = [(stage.kind, ModelSource(stage.folder).fingerprint) for stage in spec.stages]
    vocabulary = hashlib.sha256((source.folder / "tokenizer.json").read_bytes()).hexdigest()
    identity = [source.fingerprint, vocabulary, spec.pooling, spec.pools_prompt, spec.prompts, spec.lowercases, stages]
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]
