"""A model's files, from a folder or the hub, and the few facts in them that need no torch."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, LocalEntryNotFoundError

from raysponse.core.errors import StartupError
from raysponse.core.job import Kind
from raysponse.core.wire import JsonDict

# The hub matches these against whole paths, so they bring additional_chat_templates/ too.
DESCRIPTION_FILES = ["*.json", "*.jinja", "*.txt"]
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
WEIGHT_FILES = ["*.safetensors"]
OTHER_COPIES = ["original/*", "metal/*", "onnx/*", "openvino/*", "consolidated*"]
CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
UNSTATED_CONTEXT_TOKENS = 8192
FINGERPRINT_SAMPLES = 64
TOWERS: dict[Kind, str] = {"image": "vision_config", "audio": "audio_config", "video": "vision_config"}


@dataclass(frozen=True)
class ModelSource:
    folder: Path
    commit: str | None = None
    """The hub snapshot's commit hash. A local folder has none."""

    @classmethod
    def fetch(cls, model: str, revision: str | None = None, *, weights: bool) -> "ModelSource":
        folder = Path(model).expanduser()
        if folder.is_dir():
            checkpoint = cls(folder)
        else:
            snapshot = _download(model, revision, weights)
            checkpoint = cls(snapshot, commit=snapshot.name)
        for pattern in ("config.json", "tokenizer.json", *(WEIGHT_FILES if weights else ())):
            if not any(checkpoint.folder.glob(pattern)):
                raise StartupError(f"{model} can't be served, since it has no {pattern}.")
        return checkpoint

    @property
    def config(self) -> JsonDict:
        """The language model's, where the checkpoint holds other towers too."""
        config = self._read("config.json")
        return config | dict(config.get("text_config") or {})

    @property
    def towers(self) -> dict[Kind, int | None]:
        """The kinds of media that it has an encoder for, each with its token if the config names one."""
        config = self._read("config.json")
        config |= config.get("thinker_config") or {}
        return {
            kind: config.get(f"{kind}_token_id", config.get(f"{kind}_token_index"))
            for kind, tower in TOWERS.items()
            if config.get(tower) is not None
        }

    @property
    def processor_template(self) -> str | None:
        """Where a model has one apart from its tokenizer's, only this one is sure to know media."""
        return self._read("chat_template.json").get("chat_template")

    @property
    def generation_config(self) -> JsonDict:
        return self._read("generation_config.json")

    @property
    def context_tokens(self) -> int:
        return next((int(self.config[key]) for key in CONTEXT_KEYS if self.config.get(key)), UNSTATED_CONTEXT_TOKENS)

    @property
    def end_tokens(self) -> frozenset[int]:
        stated = (source.get("eos_token_id") for source in (self.config, self.generation_config))
        return frozenset(one for ids in stated if ids is not None for one in (ids if isinstance(ids, list) else [ids]))

    @property
    def weight_bytes(self) -> int:
        return sum(file.stat().st_size for pattern in WEIGHT_FILES for file in self.folder.glob(pattern))

    @property
    def fingerprint(self) -> str:
        """Tells revisions apart on any machine, by samples of the weights."""
        digest = hashlib.sha256()
        for file in sorted(self.folder.glob(WEIGHT_FILES[0])):
            with file.open("rb") as weights:
                for step in range(FINGERPRINT_SAMPLES):
                    weights.seek(file.stat().st_size * step // FINGERPRINT_SAMPLES)
                    digest.update(weights.read(4096))
        return digest.hexdigest()[:16]

    @property
    def description_fingerprint(self) -> str:
        """A hash of the files that decide tokens and prompts, the same whether or not the weights are here."""
        digest = hashlib.sha256()
        for pattern in PROMPT_FILES:
            for file in sorted(self.folder.glob(pattern)):
                digest.update(file.relative_to(self.folder).as_posix().encode())
                digest.update(hashlib.sha256(file.read_bytes()).digest())
        return digest.hexdigest()[:16]

    def _read(self, name: str) -> JsonDict:
        file = self.folder / name
        try:
            return dict(json.loads(file.read_bytes())) if file.exists() else {}
        except ValueError as error:
            raise StartupError(f"{file} is not a JSON object: {error}.") from None


def _download(model: str, revision: str | None, weights: bool) -> Path:
    patterns = DESCRIPTION_FILES + WEIGHT_FILES if weights else DESCRIPTION_FILES
    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=patterns, ignore_patterns=OTHER_COPIES))
    except GatedRepoError:
        raise StartupError(f"{model} is gated: accept its terms on Hugging Face and set HF_TOKEN.") from None
    except LocalEntryNotFoundError:
        raise StartupError(f"{model} is neither a folder nor fully downloaded, and the Hub didn't supply it.") from None
    except (HfHubHTTPError, ValueError):
        raise StartupError(f"{model} is neither a folder nor a model that Hugging Face offers you.") from None
