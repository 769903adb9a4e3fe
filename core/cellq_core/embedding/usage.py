"""How a model is meant to be used: what goes before a text, and how its tokens' vectors become one.

The ONNX file says neither. A model that was saved by Sentence Transformers says both in files beside it, and
settings overrule those.
"""

import json
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from cellq_core.embedding.settings import ModelSettings
from cellq_core.errors import Unavailable

_MODULES, _POOLING, _PROMPTS = DECLARATIONS = (
    "modules.json",
    "1_Pooling/config.json",
    "config_sentence_transformers.json",
)
# The pooling's file has either `pooling_mode` or these flags.
_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_PLAIN_MODULES = "Transformer", "Pooling", "Normalize"


class Usage(NamedTuple):
    # All that is done to the tokens' vectors, such as "cls" or "mean+Dense". Empty if nothing says.
    pooling: str = ""
    query_prefix: str = ""
    passage_prefix: str = ""
    pools_prefix: bool = True

    def prefix(self, query: bool) -> str:
        return self.query_prefix if query else self.passage_prefix

    def overruled_by(self, settings: ModelSettings) -> "Usage":
        return self._replace(
            pooling=settings.embedding_pooling or self.pooling,
            query_prefix=settings.embedding_query_prefix or self.query_prefix,
            passage_prefix=settings.embedding_passage_prefix or self.passage_prefix,
        )


def declared_in(folder: Path) -> Usage:
    modules, pooling, about = (_read(folder, name) for name in (_MODULES, _POOLING, _PROMPTS))
    modes = pooling.get("pooling_mode") or [mode for flag, mode in _FLAGS.items() if pooling.get(flag)]
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    steps = [*([modes] if isinstance(modes, str) else modes), *(k for k in kinds if k not in _PLAIN_MODULES)]
    prompts = about.get("prompts") or {}

    def prompt(*names: str | None) -> str:
        return next(filter(None, map(prompts.get, (*names, about.get("default_prompt_name")))), "")

    prefixes = prompt("query"), prompt("document", "passage", "corpus")
    return Usage("+".join(steps), *prefixes, pooling.get("include_prompt", True))


def _read(folder: Path, name: str) -> Any:
    try:
        return json.loads((folder / name).read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError:
        raise Unavailable(f"The embedding model's {name} is not JSON.") from None


def name_of(model: str, **choices: object) -> str:
    """The name that stored vectors carry. It changes with any choice that changes them, and with no other.

    So a choice that is empty leaves no trace, and a query's prefix is not one.
    """
    made = {name: choice for name, choice in choices.items() if choice}
    return f"{model}+{sha256(json.dumps(made, sort_keys=True).encode()).hexdigest()[:12]}" if made else model
