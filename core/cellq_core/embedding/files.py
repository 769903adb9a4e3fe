"""Finding a local model's files: in a folder, in Hugging Face's cache, or else by download."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cellq_core.errors import Unavailable

_TOKENIZER = "tokenizer.json"
_WEIGHTS = "onnx/model_quantized.onnx", "onnx/model.onnx", "model_quantized.onnx", "model.onnx"
_NEEDS = f"it needs {_TOKENIZER} and one of {', '.join(_WEIGHTS)}"


class ModelFiles(NamedTuple):
    tokenizer: Path
    weights: Path


def find_files(model: str) -> ModelFiles:
    folder = Path(model).expanduser()
    if not folder.is_dir() and not model.startswith(("/", ".", "~")):
        return _from_hub(model)
    weights = next((folder / name for name in _WEIGHTS if (folder / name).is_file()), None)
    if weights is None or not (folder / _TOKENIZER).is_file():
        raise Unavailable(f"The folder in CELLQ_EMBEDDING_MODEL holds no embedding model: {_NEEDS}.")
    return ModelFiles(folder / _TOKENIZER, weights)


def _from_hub(repository: str) -> ModelFiles:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError

    # A model that is here already is used as it is, with no request.
    tokenizer, *weights = (try_to_load_from_cache(repository, name) for name in (_TOKENIZER, *_WEIGHTS))
    cached = next((path for path in weights if isinstance(path, str)), None)
    if isinstance(tokenizer, str) and cached:
        return ModelFiles(Path(tokenizer), Path(cached))
    try:
        # A download retries an unreachable hub for over 20 seconds, while searches wait. This asks once.
        get_hf_file_metadata(hf_hub_url(repository, _TOKENIZER), timeout=10)
        downloaded = Path(hf_hub_download(repository, _TOKENIZER))
        for name in _WEIGHTS:
            with suppress(RemoteEntryNotFoundError):
                return ModelFiles(downloaded, Path(hf_hub_download(repository, name)))
    except Exception as error:
        raise Unavailable(
            f"The embedding model {repository} could not be downloaded from Hugging Face"
            f" ({type(error).__name__}); CELLQ_EMBEDDING_MODEL can name a folder instead."
        ) from error
    raise Unavailable(f"The embedding model {repository} has no ONNX form: {_NEEDS}.")
