"""Which models embed and summarize. Gateways, workers and jobs must all be given the same ones."""

from typing import Literal, Self

from pydantic import Field, model_validator

from cellq_core.settings import EnvSettings

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
DEFAULT_REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"

_URL = "^https?://"


class ModelSettings(EnvSettings):
    # A repository on Hugging Face or a folder; with `embedding_url`, the endpoint's name for its model.
    embedding_model: str = Field(default=DEFAULT_MODEL, max_length=512)
    embedding_revision: str | None = None
    # These overrule what a model declares of itself.
    embedding_pooling: Literal["mean", "cls", "max", "lasttoken"] | None = None
    embedding_query_prefix: str = Field(default="", max_length=400)
    embedding_passage_prefix: str = Field(default="", max_length=400)
    embedding_url: str | None = Field(default=None, pattern=_URL, repr=False)
    embedding_api_key: str | None = Field(default=None, repr=False)
    summary_model: str | None = None
    summary_url: str | None = Field(default=None, pattern=_URL, repr=False)
    summary_api_key: str | None = Field(default=None, repr=False)

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if self.embedding_url and "embedding_model" not in self.model_fields_set:
            raise ValueError("CELLQ_EMBEDDING_URL needs CELLQ_EMBEDDING_MODEL, the name of a model there")
        if self.embedding_url and (self.embedding_pooling or self.embedding_revision):
            raise ValueError("CELLQ_EMBEDDING_POOLING and _REVISION are for a local model, not one at a URL")
        if bool(self.summary_url) != bool(self.summary_model):
            raise ValueError("Set both CELLQ_SUMMARY_URL and CELLQ_SUMMARY_MODEL, or neither")
        return self
