"""Tells a checkpoint's task, and reads the files in which sentence-transformers describes an encoder."""

import json
from dataclasses import dataclass
from pathlib import Path

from raysponse.core.encoding import EncoderTask, Task
from raysponse.core.errors import StartupError
from raysponse.core.model_config import Config, stated_context_length
from raysponse.core.source.files import read_json
from raysponse.core.source.model_source import ModelSource

MODULES_FILE = "modules.json"
SETTINGS_FILE = "config_sentence_transformers.json"
TRANSFORMER_FILE = "sentence_bert_config.json"
DOCUMENT_PROMPTS = ("document", "passage", "corpus")
UNSTATED_CONTEXT_TOKENS = 512
NO_LIMIT = 1 << 24  # A tokenizer with no limit states a number above this.
POOLING_FLAGS = {  # In the order in which their vectors are joined.
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class Stage:
    """One of the modules that follow the pooling."""

    kind: str
    folder: Path

    @property
    def config(self) -> Config:
        return read_json(self.folder / "config.json")


@dataclass(frozen=True)
class EncoderSpec:
    """How a model's hidden states become its output."""

    task: EncoderTask
    context_tokens: int
    prompts: dict[str, str]  # By role, and under "" for a text that has none.
    lowercases: bool
    pooling: tuple[str, ...] = ()
    pools_prompt: bool = True
    stages: tuple[Stage, ...] = ()


def detect_task(source: ModelSource) -> Task:
    """A decoder that embeds has the config of one that generates. Only its modules tell them apart."""
    if _head(source).endswith("ForSequenceClassification"):
        return "rerank"
    if source.read_json(SETTINGS_FILE).get("model_type") == "CrossEncoder":
        return "rerank"
    return "embed" if (source.folder / MODULES_FILE).exists() else "generate"


def read_encoder(source: ModelSource, task: EncoderTask) -> EncoderSpec:
    """Refuses a checkpoint whose outputs would differ from those of sentence-transformers."""
    if source.gguf or source.adapter or source.read_json("config.json").get("quantization_config"):
        raise StartupError("An embedder or reranker must be whole, unquantized safetensors. Serve its original.")
    transformer = source.read_json(TRANSFORMER_FILE)
    if "message" in (transformer.get("modality_config") or {}):
        raise StartupError("This model reads its inputs through a chat template, which is not supported for encoders.")
    modules = _modules(source)
    context_tokens = _context_tokens(source)
    prompts = _prompts(source.read_json(SETTINGS_FILE))
    lowercases = bool(transformer.get("do_lower_case"))
    if task == "rerank":
        _check_reranker(source, modules)
        return EncoderSpec(task, context_tokens, prompts, lowercases)

    kinds = [module.kind for module in modules]
    if not modules:
        raise StartupError(
            f"This model has no {MODULES_FILE}, so its pooling is unknown. Save it with sentence-transformers."
        )
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize", "Dropout"}:
        raise StartupError(
            f"This model's modules are {', '.join(kinds)}. "
            "An embedder must be a Transformer and a Pooling, and then any of Dense and Normalize."
        )
    pooling = modules[1].config
    if not pooling:
        raise StartupError(f"{modules[1].folder / 'config.json'} is missing, though {MODULES_FILE} names it.")
    stages = tuple(module for module in modules[2:] if module.kind != "Dropout")
    pools_prompt = pooling.get("include_prompt", True)
    return EncoderSpec(task, context_tokens, prompts, lowercases, _pooling_modes(pooling), pools_prompt, stages)


def _head(source: ModelSource) -> str:
    return str((source.read_json("config.json").get("architectures") or [""])[0])


def _modules(source: ModelSource) -> list[Stage]:
    file = source.folder / MODULES_FILE
    if not file.exists():
        return []
    try:
        entries = json.loads(file.read_bytes())
        return [Stage(entry["type"].rpartition(".")[2], source.folder / entry["path"]) for entry in entries]
    except (ValueError, TypeError, KeyError, AttributeError):
        raise StartupError(f"{file} is not a list of modules, each with a type and a path.") from None


def _check_reranker(source: ModelSource, modules: list[Stage]) -> None:
    config = source.read_json("config.json")
    labels = config.get("num_labels") or len(config.get("id2label") or "01")
    if not _head(source).endswith("ForSequenceClassification") or len(modules) > 1:
        raise StartupError("A reranker must be a sequence classifier with no other modules, and this model is not.")
    if labels != 1:
        raise StartupError(f"This model is a classifier with {labels} labels, and a reranker has one score.")


def _context_tokens(source: ModelSource) -> int:
    trained = source.read_json(TRANSFORMER_FILE).get("max_seq_length")
    stated = trained or source.read_json("tokenizer_config.json").get("model_max_length")
    limits = [stated, stated_context_length(source.read_json("config.json"))]
    return min((int(limit) for limit in limits if limit and limit < NO_LIMIT), default=UNSTATED_CONTEXT_TOKENS)


def _prompts(settings: Config) -> dict[str, str]:
    named = settings.get("prompts") or {}
    default = named.get(settings.get("default_prompt_name")) or ""
    document = next((named[name] for name in DOCUMENT_PROMPTS if named.get(name)), "")
    return {"": default, "query": named.get("query") or "", "document": document}


def _pooling_modes(config: Config) -> tuple[str, ...]:
    stated = config.get("pooling_mode") or [mode for flag, mode in POOLING_FLAGS.items() if config.get(flag)] or "mean"
    modes = (stated,) if isinstance(stated, str) else tuple(stated)
    for mode in modes:
        if mode not in POOLING_FLAGS.values():
            raise StartupError(f"This model's pooling is {mode!r}, which is not supported.")
    return modes
