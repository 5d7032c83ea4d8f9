"""A model's files: finding, fetching and fingerprinting them. Needs no torch."""

import hashlib
import json
from pathlib import Path
from typing import Any

from common.models.support import NATIVE, is_native
from common.wire.info import ModelFiles

ARCHITECTURES = tuple(NATIVE)
TEXT_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
"""What a router needs to turn text into tokens and back."""
INDEX_FILE = "model.safetensors.index.json"
FINGERPRINT_SAMPLES = 256


def fetch(model: str, revision: str | None, weights: bool, impl: str = "auto") -> Path:
    """The folder that holds `model`, downloaded first if it names a model on the hub."""
    if Path(model).is_dir():
        if revision:
            raise ValueError(f"--revision applies to models on the hub, and {model} is a folder")
        return Path(model)
    folder = download(model, revision, list(TEXT_FILES))
    # A refusal should not have to wait for the weights.
    if not is_native(read_json(folder / "config.json"), impl):
        from common.models.spec import read_spec  # Only transformers knows, and it needs torch.

        read_spec(folder, impl)
    text_files(folder)
    # Not by the commit in the folder's name, which some offline caches cannot be asked for.
    wanted = [*TEXT_FILES, INDEX_FILE, "model*.safetensors"]
    return download(model, revision, wanted) if weights else folder


def download(model: str, revision: str | None, wanted: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=wanted))
    except Exception as error:  # The hub's client raises many unrelated kinds.
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"{model} is no folder, and cannot be downloaded: {reason}") from error


def check_supported(folder: Path) -> None:
    """By Baton's own layers."""
    is_native(read_json(folder / "config.json"), "native")


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ValueError(f"{path.parent} has no {path.name}: it is not a model of transformers")
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged or incomplete: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} is damaged: it holds no JSON object")
    return content


def text_files(folder: Path) -> ModelFiles:
    if not (folder / "tokenizer.json").is_file():
        raise ValueError(f"{folder} has no tokenizer.json: save its tokenizer with transformers")
    return {name: (folder / name).read_bytes() for name in TEXT_FILES if (folder / name).is_file()}


def weight_files(folder: Path) -> list[Path]:
    if (folder / INDEX_FILE).is_file():
        places = read_json(folder / INDEX_FILE).get("weight_map")
        if not isinstance(places, dict) or not places:
            raise ValueError(f"{folder / INDEX_FILE} is damaged: its weight_map lists no files")
        names = sorted(set(map(str, places.values())))
        if missing := [name for name in names if not (folder / name).is_file()]:
            raise ValueError(f"{folder} lacks {', '.join(missing)}, listed in {INDEX_FILE}")
        return [folder / name for name in names]
    if files := sorted(folder.glob("*.safetensors")):
        return files
    raise ValueError(f"{folder} has no safetensors weights; --load-format dummy runs without any")


def fingerprint(folder: Path, weights: list[Path]) -> str:
    """Differs between checkpoints, without reading all of one: the weights are only sampled."""
    config = read_json(folder / "config.json")
    digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
    for path in weights:
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(4096, size // FINGERPRINT_SAMPLES)):
                file.seek(offset)
                digest.update(file.read(4096))
    return digest.hexdigest()[:16]
