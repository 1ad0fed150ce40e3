"""A model's files, from a folder or a repository: its config, its tokenizer and where its weights are. No torch."""

import hashlib
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

from raysponse.core.errors import StartupError
from raysponse.core.gguf.names import SETTINGS_FILE, is_gguf, model_names
from raysponse.core.job import Kind
from raysponse.core.model_config import (
    CONTEXT_KEYS,
    Config,
    context_length,
    stated_context_length,
    text_config_with_defaults,
)
from raysponse.core.source import gguf_files
from raysponse.core.source.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, is_adapter, overlay
from raysponse.core.source.cache import cached_folder, links_to
from raysponse.core.source.files import read_json, refuse_lfs_pointer
from raysponse.core.source.name import ModelName
from raysponse.core.source.repository import look_up

if TYPE_CHECKING:
    from raysponse.core.gguf.model import GgufModel

# A repository matches these against whole paths, so they bring additional_chat_templates/ too.
DESCRIPTION_FILES = ["*.json", "*.jinja", "*.txt"]
WEIGHT_FILES = "*.safetensors"
OTHER_COPIES = ["original/*", "metal/*", "onnx/*", "openvino/*", "consolidated*"]
PROMPT_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "*processor_config.json",
]
DEFAULTED_KEYS = ("vocab_size", "rope_parameters", *CONTEXT_KEYS)
SINGLE_WEIGHT_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
FINGERPRINT_SAMPLES = 64
TOWERS: dict[Kind, str] = {"image": "vision_config", "audio": "audio_config", "video": "vision_config"}


@dataclass(frozen=True)
class ModelSource:
    """A model's folder. Whatever is wrong with a file is raised as a StartupError that names it."""

    folder: Path
    commit: str | None = None  # The download's commit hash. A local folder has none. An adapter has its own.
    adapter: Path | None = None  # The folder of a PEFT adapter, whose weights go on top of these.
    gguf: "GgufModel | None" = field(default=None, compare=False, repr=False)  # Then `folder` only describes it.
    base_commit: str | None = None  # That of an adapter's base.

    @classmethod
    def fetch(cls, model: str, revision: str | None = None, *, weights: bool) -> "ModelSource":
        """Opens a folder or a GGUF file, or downloads them, and checks that the files are there."""
        source = _locate(model, revision, weights)
        if source.adapter:
            source = _with_base(model, source.adapter, source.commit, weights)
        source._check_description(model)
        if weights:
            if not source.weight_files:
                raise StartupError(f"{model} can't be served, since it has no {WEIGHT_FILES}.")
            for file in source.weight_files:
                _check_present(file)
        return source

    @property
    def config(self) -> Config:
        """The language model's config, with transformers' defaults for a context or vocabulary that it omits."""
        stated = self._text_config
        config = self.read_json("config.json") | stated
        if stated.get("vocab_size") and stated_context_length(stated):
            return config
        defaults = self._config_with_defaults
        return config | {key: defaults[key] for key in DEFAULTED_KEYS if defaults.get(key) and not stated.get(key)}

    @property
    def generation_config(self) -> Config:
        return self.read_json("generation_config.json")

    @property
    def default_settings(self) -> Config:
        """A GGUF's sampling defaults that a generation_config has no key for, by our settings' names."""
        return self.read_json(SETTINGS_FILE) if self.gguf else {}

    @property
    def towers(self) -> dict[Kind, int | None]:
        """The kinds of media that it has an encoder for, each with its token if the config names one."""
        config = self.read_json("config.json")
        config |= config.get("thinker_config") or {}
        return {
            kind: config.get(f"{kind}_token_id", config.get(f"{kind}_token_index"))
            for kind, tower in TOWERS.items()
            if config.get(tower) is not None
        }

    @property
    def processor_template(self) -> str | None:
        """The processor's chat template. Where it differs from the tokenizer's, only it is sure to know media."""
        return self.read_json("chat_template.json").get("chat_template")

    @property
    def context_tokens(self) -> int:
        return context_length(self.config)

    @property
    def end_tokens(self) -> frozenset[int]:
        """Every end token that a config states. A class's default counts only if none does: it may be any token."""
        configs = [self.read_json("config.json"), self._text_config, self.generation_config]
        if not any("eos_token_id" in config for config in configs):
            configs = [self._config_with_defaults]
        tokens: set[int] = set()
        for config in configs:
            stated = config.get("eos_token_id")
            if stated is not None:
                tokens.update(stated if isinstance(stated, list) else [stated])
        return frozenset(tokens)

    def load_tokenizer(self) -> Tokenizer:
        file = self.folder / "tokenizer.json"
        try:
            return Tokenizer.from_file(str(file))
        except Exception as error:  # tokenizers raises nothing narrower.
            raise StartupError(f"{file} is truncated or damaged ({error}).") from None

    @property
    def weight_files(self) -> list[Path]:
        """The files that hold the model's tensors, including any shard that the index names and the folder lacks."""
        if self.gguf:
            return list(self.gguf.files)
        if (self.folder / SINGLE_WEIGHT_FILE).exists():
            return [self.folder / SINGLE_WEIGHT_FILE]
        shards = self.read_json(SHARD_INDEX).get("weight_map")
        if isinstance(shards, dict):
            return sorted({self.folder / name for name in shards.values()})
        return sorted(file for file in self.folder.glob(WEIGHT_FILES) if file.name != ADAPTER_WEIGHTS)

    @property
    def has_weights(self) -> bool:
        """Whether there are weights to examine. A snapshot that lacks some has merely not been downloaded whole."""
        files = self.weight_files
        if self.adapter and not (self.adapter / ADAPTER_WEIGHTS).exists():
            return False
        if (self.commit or self.base_commit) and not all(file.exists() for file in files):
            return False
        return bool(files)

    @property
    def weight_bytes(self) -> int:
        if self.gguf:
            return self.gguf.weight_bytes
        return sum(file.stat().st_size for file in self.weight_files if file.exists())

    @cached_property
    def tensor_files(self) -> dict[str, Path]:
        """The safetensors file of each tensor, by the tensor's name. Reading this checks every header."""
        files: dict[str, Path] = {}
        for file in () if self.gguf else self.weight_files:
            with _open(file) as opened:
                files |= dict.fromkeys(opened.keys(), file)
        return files

    @property
    def fingerprint(self) -> str:
        """A hash of samples of the weights, which tells revisions apart on any machine."""
        digest = hashlib.sha256()
        files = self.gguf.files if self.gguf else sorted(self.folder.glob(WEIGHT_FILES))
        for file in files:
            with file.open("rb") as weights:
                for step in range(FINGERPRINT_SAMPLES):
                    weights.seek(file.stat().st_size * step // FINGERPRINT_SAMPLES)
                    digest.update(weights.read(4096))
        if self.adapter:
            digest.update(ModelSource(self.adapter).fingerprint.encode())
            digest.update((self.adapter / ADAPTER_CONFIG).read_bytes())
        return digest.hexdigest()[:16]

    @property
    def description_fingerprint(self) -> str:
        """A hash of the files that a job and a replica must agree on. Templates and defaults are not among them."""
        digest = hashlib.sha256()
        for name in ("config.json", "tokenizer.json"):
            file = self.folder / name
            digest.update(hashlib.sha256(file.read_bytes() if file.exists() else b"").digest())
        if self.gguf:  # Its quantizations may share a description.
            digest.update(self.gguf.file_type.encode())
        if self.adapter:
            digest.update((self.adapter / ADAPTER_CONFIG).read_bytes())
            digest.update(str(self.base_commit).encode())
        return digest.hexdigest()[:16]

    def read_json(self, name: str) -> Config:
        """The object in one of the folder's files, or an empty one if there is no such file."""
        return read_json(self.folder / name)

    @property
    def _text_config(self) -> Config:
        """The part of config.json that describes the language model, which is all of it if there are no towers."""
        config = self.read_json("config.json")
        thinker = config.get("thinker_config") or {}
        return dict(config.get("text_config") or thinker.get("text_config") or config)

    @property
    def _config_with_defaults(self) -> Config:
        return text_config_with_defaults(self.read_json("config.json"))

    @property
    def _prompt_files(self) -> list[Path]:
        return [file for pattern in PROMPT_FILES for file in sorted(self.folder.glob(pattern))]

    def _check_description(self, model: str) -> None:
        for name in ("config.json", "tokenizer.json"):
            if not (self.folder / name).exists():
                raise StartupError(f"{model} can't be served, since it has no {name}.")
        for file in self._prompt_files:
            refuse_lfs_pointer(file)


def _check_present(file: Path) -> None:
    if not file.exists():
        raise StartupError(f"{file} is missing, though {SHARD_INDEX} names it.")
    refuse_lfs_pointer(file)


def _open(file: Path) -> safe_open:
    """safetensors checks that the file is as long as its header says."""
    try:
        _check_present(file)
        return safe_open(file, framework="numpy")
    except OSError as error:
        raise StartupError(f"{file} can't be read ({error}).") from None
    except SafetensorError as error:
        raise StartupError(f"{file} is truncated or damaged, so download it again ({error}).") from None


def _locate(model: str, revision: str | None, weights: bool) -> ModelSource:
    """Safetensors are preferred where there are GGUF files too, unless a quantization is named."""
    place, quant = ModelName.parse(model)
    path = Path(place).expanduser()
    if path.is_file():
        return _from_gguf(gguf_files.from_file(path))
    if path.is_dir():
        if not quant and is_adapter(links_to(path)):
            return ModelSource(path, adapter=path)
        if quant or (not ModelSource(path).weight_files and model_names(gguf_files.names_in(path))):
            return _from_gguf(gguf_files.from_folder(path, quant))
        return _from_folder(path, None)
    if is_gguf(place) and place.count("/") != 1:  # A repository's name may end so too.
        raise StartupError(f"There is no file {place}.")

    repository = look_up(place, revision)
    if not quant and is_adapter(repository.files):
        patterns = [*DESCRIPTION_FILES, ADAPTER_WEIGHTS] if weights else DESCRIPTION_FILES
        snapshot = repository.download(patterns, ignored=["checkpoint-*"])
        return ModelSource(snapshot, snapshot.name, adapter=snapshot)
    has_safetensors = any(fnmatch(name, WEIGHT_FILES) for name in repository.files)
    if quant or (not has_safetensors and model_names(repository.files)):
        return _from_gguf(gguf_files.from_repository(repository, quant, weights))
    patterns = [*DESCRIPTION_FILES, WEIGHT_FILES] if weights else DESCRIPTION_FILES
    snapshot = repository.download(patterns, OTHER_COPIES)
    return _from_folder(snapshot, snapshot.name)


def _with_base(model: str, adapter: Path, commit: str | None, weights: bool) -> ModelSource:
    """The source of an adapter's base, with the adapter on top."""
    config = read_json(adapter / ADAPTER_CONFIG)
    name = config.get("base_model_name_or_path")
    if not name or not isinstance(name, str):
        raise StartupError(f"{model} is an adapter, and its {ADAPTER_CONFIG} has no base_model_name_or_path.")
    if weights and not (adapter / ADAPTER_WEIGHTS).exists():
        raise StartupError(f"The adapter {model} can't be served, since it has no {ADAPTER_WEIGHTS}.")
    try:
        base = _locate(str(adapter / name) if (adapter / name).exists() else name, config.get("revision"), weights)
    except StartupError as error:
        raise StartupError(f"{model} is an adapter, whose base can't be opened: {error}") from None
    if base.adapter:
        raise StartupError(f"{model} is an adapter, and so is its base {name}.")
    files = overlay(base.folder, adapter)
    folder = cached_folder(files) if files else base.folder
    return replace(base, folder=folder, commit=commit, adapter=adapter, base_commit=base.commit)


def _from_folder(folder: Path, commit: str | None) -> ModelSource:
    if (folder / "tekken.json").exists() and not (folder / "tokenizer.json").exists():
        from raysponse.core.source.tekken import with_tokenizer  # It needs the gguf package.

        return ModelSource(cached_folder(with_tokenizer(folder)), commit)
    return ModelSource(folder, commit)


def _from_gguf(found: gguf_files.FoundGguf) -> ModelSource:
    return ModelSource(cached_folder(found.description), found.commit, gguf=found.weights)
