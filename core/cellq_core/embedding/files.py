"""Finding a local model's files: in a folder, in Hugging Face's cache, or else by download.

A branch on the hub can move. So all of a model's files come from one commit, and a machine stays with the
commit that it first downloaded.
"""

import logging
import os
import posixpath
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from cellq_core.embedding.settings import DEFAULT_MODEL, DEFAULT_REVISION
from cellq_core.embedding.usage import DECLARATIONS
from cellq_core.errors import Unavailable

log = logging.getLogger(__name__)

_TOKENIZER = "tokenizer.json"
_WEIGHTS = "onnx/model_quantized.onnx", "onnx/model.onnx", "model_quantized.onnx", "model.onnx"
_NEEDS = f"it needs {_TOKENIZER} and one of {', '.join(_WEIGHTS)}"
# How ONNX's protobuf says that a tensor is in another file: the key `location`, a length, and a name.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f])(?=(.{1,127}))", re.DOTALL)
# The search holds the GIL, so a large file is read in blocks, which overlap by more than a match's length.
_BLOCK_BYTES, _OVERLAP_BYTES = 2**20, 256


class ModelFiles(NamedTuple):
    tokenizer: Path
    weights: Path
    # The files that `weights` keeps its tensors in, such as `model.onnx_data`.
    data: list[Path]

    @property
    def folder(self) -> Path:
        return self.tokenizer.parent


def find_files(model: str, revision: str | None = None) -> ModelFiles:
    folder = Path(model).expanduser()
    if not folder.is_dir() and not model.startswith(("/", ".", "~")):
        files = _from_hub(model, revision or (DEFAULT_REVISION if model == DEFAULT_MODEL else "main"))
    elif (files := _in(folder)) is None:
        raise Unavailable(f"The folder in CELLQ_EMBEDDING_MODEL holds no embedding model: {_NEEDS}.")
    if files is None:
        raise Unavailable(f"The embedding model {model} has no ONNX form: {_NEEDS}.")
    if missing := _missing(files):
        raise Unavailable(f"The embedding model lacks {missing.name}, which holds some of its weights.")
    return files


def _in(folder: Path) -> ModelFiles | None:
    weights = next((folder / name for name in _WEIGHTS if (folder / name).is_file()), None)
    if weights is None or not (folder / _TOKENIZER).is_file():
        return None
    return ModelFiles(folder / _TOKENIZER, weights, [weights.parent / name for name in _data_names(weights)])


def _data_names(weights: Path) -> list[str]:
    names, window = set(), b""
    with weights.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            window = window[-_OVERLAP_BYTES:] + block
            names |= {rest[: ord(size)] for size, rest in _LOCATION.findall(window) if len(rest) >= ord(size)}
    return sorted(name.decode() for name in names)


def _missing(files: ModelFiles) -> Path | None:
    return next((path for path in files.data if not path.is_file()), None)


def _from_hub(repository: str, revision: str) -> ModelFiles | None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    from huggingface_hub import try_to_load_from_cache

    def in_cache(ref: str) -> ModelFiles | None:
        tokenizer = try_to_load_from_cache(repository, _TOKENIZER, revision=ref)
        return _in(Path(tokenizer).parent) if isinstance(tokenizer, str) else None

    # The cache may hold just some of a model. So a whole download gets a ref of its own, which nobody moves.
    own_ref = f"cellq-{quote(revision, safe='')}"
    whole = in_cache(own_ref)
    cached = whole or in_cache(revision)
    if cached and not _missing(cached) and (whole or revision == DEFAULT_REVISION):
        return cached
    try:
        files = _download(repository, cached.folder.name if cached else revision)
    except Exception as error:
        if cached and not _missing(cached):
            details = {"model": repository, "cause": type(error).__name__}
            log.warning("the embedding model is used as cached, and may lack what it declares", extra=details)
            return cached
        raise Unavailable(
            f"The embedding model {repository} could not be downloaded from Hugging Face"
            f" ({type(error).__name__}); CELLQ_EMBEDDING_MODEL can name a folder instead."
        ) from error
    if files:
        commit, refs = files.folder.name, files.folder.parent.with_name("refs")
        # A cache that cannot be written to costs one request at each start.
        with suppress(OSError):
            refs.mkdir(exist_ok=True)
            (refs / own_ref).write_text(commit)
        if commit != revision:
            details = {"model": repository, "commit": commit}
            log.warning("set CELLQ_EMBEDDING_REVISION, so that every machine gets this commit", extra=details)
    return files


def _download(repository: str, revision: str) -> ModelFiles | None:
    from huggingface_hub import hf_hub_download, model_info

    # A download retries an unreachable hub for over 20 seconds, while searches wait. This asks once.
    about = model_info(repository, revision=revision, timeout=10)
    commit, listed = about.sha or revision, {file.rfilename for file in about.siblings or ()}

    def fetch(*names: str) -> list[Path]:
        return [Path(hf_hub_download(repository, name, revision=commit)) for name in names if name in listed]

    weights = next((name for name in _WEIGHTS if name in listed), None)
    if weights is None or _TOKENIZER not in listed:
        return None
    # The weights come last, so that half a download is never taken for a model that declares nothing.
    *_, tokenizer, graph = fetch(*DECLARATIONS, _TOKENIZER, weights)
    fetch(*(posixpath.normpath(posixpath.join(weights, "..", name)) for name in _data_names(graph)))
    return _in(tokenizer.parent)
