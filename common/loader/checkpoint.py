"""A model's files: finding and fetching them. Needs no torch."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from common.loader.tiktoken import TIKTOKEN_FILE, is_kimis, tokenizer_json
from common.wire.info import ModelFiles
from common.wire.media_files import PROCESSOR_FILES, VIDEO_PROCESSOR_FILE

MODELOPT_FILE = "hf_quant_config.json"
TEXT_FILES = (
    "config.json",
    MODELOPT_FILE,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    TIKTOKEN_FILE,
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    *PROCESSOR_FILES,
    VIDEO_PROCESSOR_FILE,
)
"""All but the weights. With them, a router turns text into tokens and back."""
VOCABULARY_FILE = "vocab.txt"
"""Older encoders have only this in place of tokenizer.json."""
INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
MODULES_FILE = "modules.json"
MODULE_FILES = (
    *(MODULES_FILE, "config_sentence_transformers.json", "sentence_*_config.json"),
    "[0-9]*_*/config.json",
)
MODULE_WEIGHTS = f"[0-9]*_*/{SINGLE_FILE}"
"""Patterns for the files of sentence-transformers."""
ADAPTER_CONFIG = "adapter_config.json"
LONGEST_HEADER = 100_000_000
"""In bytes, as safetensors has it."""
NAMED_WEIGHTS = "transformers_weights"
"""The entry of config.json with which a model names another file or index than the usual."""


def fetch(
    model: str, revision: str | None, weights: bool, check: Callable[[Path], None] | None = None
) -> Path:
    """The folder that holds `model`, downloaded first if it names a model on the hub.

    `check` is given the folder before the weights are downloaded.
    """
    if Path(model).is_dir():
        if revision:
            raise ValueError(f"--revision applies to models on the hub, and {model} is a folder")
        return Path(model)
    small = [*TEXT_FILES, VOCABULARY_FILE, *MODULE_FILES]
    folder = download(model, revision, small)
    config = read_json(folder / "config.json")
    if check:
        check(folder)
    _check_tokenizer(folder)
    wanted = [*small, MODULE_WEIGHTS]
    if named := config.get(NAMED_WEIGHTS):
        wanted.append(f"{Path(str(named)).name.partition('.')[0]}*.safetensors*")
    # By the same revision again: some offline caches cannot look up the commit that it named.
    return _download_weights(model, revision, wanted) if weights else folder


def fetch_head(name: str, weights: bool) -> Path:
    """The same for a draft head, which has no tokenizer."""
    if Path(name).is_dir():
        return Path(name)
    return (_download_weights if weights else download)(name, None, ["config.json"])


def _download_weights(model: str, revision: str | None, beside: list[str]) -> Path:
    """An index may also name files such as `mtp.safetensors`. Any others may be second copies."""
    wanted = [*beside, INDEX_FILE, "model*.safetensors"]
    folder = download(model, revision, wanted)
    lacking = [str(f.relative_to(folder)) for f in _choose_files(folder) if not f.is_file()]
    return download(model, revision, wanted + lacking) if lacking else folder


def download(model: str, revision: str | None, wanted: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=wanted))
    except Exception as error:  # The hub's client raises many unrelated kinds.
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"{model} is no folder, and cannot be downloaded: {reason}") from error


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


def read_config(folder: Path) -> dict[str, Any]:
    """config.json. Earlier releases of ModelOpt keep its `quantization_config` in another file."""
    config = read_json(folder / "config.json")
    if not config.get("quantization_config") and (folder / MODELOPT_FILE).is_file():
        config["quantization_config"] = read_json(folder / MODELOPT_FILE)
    return config


def text_files(folder: Path) -> ModelFiles:
    """They always have a tokenizer.json, which is made here for Kimi and for older encoders."""
    _check_tokenizer(folder)
    files = {name: (folder / name).read_bytes() for name in TEXT_FILES if (folder / name).is_file()}
    if "tokenizer.json" not in files:
        files["tokenizer.json"] = _made_tokenizer(folder, files)
    return files


def _made_tokenizer(folder: Path, files: ModelFiles) -> bytes:
    if TIKTOKEN_FILE in files:
        return tokenizer_json(files[TIKTOKEN_FILE], read_json(folder / "tokenizer_config.json"))
    from transformers import AutoTokenizer

    loaded: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if not hasattr(loaded, "backend_tokenizer"):
        raise ValueError(f"{folder} has a {type(loaded).__name__}, which has no tokenizer.json")
    return str(loaded.backend_tokenizer.to_str()).encode()


def _check_tokenizer(folder: Path) -> None:
    if (folder / "tokenizer.json").is_file() or (folder / VOCABULARY_FILE).is_file():
        return
    has_tiktoken = (folder / TIKTOKEN_FILE).is_file()
    if not (has_tiktoken and is_kimis(read_json(folder / "tokenizer_config.json"))):
        raise ValueError(
            f"{folder} has no tokenizer.json: save its tokenizer with transformers, or serve a "
            "copy of the model that has one"
        )


def is_hub_snapshot(folder: Path) -> bool:
    return folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")


def weight_files(folder: Path) -> list[Path]:
    """Those that transformers would load. A folder that could mean other weights is refused."""
    adapter = sorted(file.name for file in folder.glob("adapter_model.*"))
    if adapter and (folder / ADAPTER_CONFIG).is_file():
        raise ValueError(
            f"{folder} has an adapter, which would be left out: merge it into the weights, and "
            f"remove {' and '.join([ADAPTER_CONFIG, *adapter])}"
        )
    files = _choose_files(folder)
    if missing := [file.name for file in files if not file.is_file()]:
        raise ValueError(f"{folder} lacks {', '.join(missing)}, named in its index or config.json")
    _check_duplicates(files)
    return files


def _choose_files(folder: Path) -> list[Path]:
    single, index = folder / SINGLE_FILE, folder / INDEX_FILE
    if named := read_json(folder / "config.json").get(NAMED_WEIGHTS):
        path = folder / str(named)
        return _listed_in(path) if path.suffix == ".json" else [path]
    shards = _listed_in(index) if index.is_file() else []
    if single.is_file() and single not in shards:
        # A hub repository may publish both forms. In any other folder, one of them is stale.
        if any(map(Path.is_file, shards)) and not is_hub_snapshot(folder):
            raise ValueError(
                f"{folder} has both {SINGLE_FILE} and the shards of {INDEX_FILE}, which may be "
                "different weights: remove the one that is out of date"
            )
        return [single]
    if files := shards or sorted(folder.glob("*.safetensors")):
        return files
    raise ValueError(f"{folder} has no safetensors weights; --load-format dummy runs without any")


def _listed_in(index: Path) -> list[Path]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise ValueError(f"{index} is damaged: its weight_map lists no files")
    return [index.parent / name for name in sorted(set(map(str, places.values())))]


class _Stored(NamedTuple):
    """Where a safetensors file has a tensor."""

    path: Path
    kind: tuple[object, object]
    """Its type and shape."""
    start: int
    end: int

    def read(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.start)
            return file.read(self.end - self.start)


def _check_duplicates(files: list[Path]) -> None:
    """Refuse a tensor that two files store with different values: either could be the stale one."""
    seen: dict[str, _Stored] = {}
    for path in files:
        for name, stored in _read_header(path).items():
            first = seen.setdefault(name, stored)
            if first is not stored and (first.kind, first.read()) != (stored.kind, stored.read()):
                raise ValueError(
                    f"{first.path} and {path.name} both have {name}, with different values: "
                    "remove the files that are out of date, or save the model to an empty folder"
                )


def _read_header(path: Path) -> dict[str, _Stored]:
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(length, LONGEST_HEADER)))
        header.pop("__metadata__", None)
        return {
            name: _Stored(
                path, (at["dtype"], at["shape"]), *(8 + length + n for n in at["data_offsets"])
            )
            for name, at in header.items()
        }
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise ValueError(f"{path} is damaged or incomplete: it has no safetensors header") from None
