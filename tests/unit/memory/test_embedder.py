"""Passages, and the embedder when its model is a folder, an endpoint, or missing."""

import subprocess
import sys
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from cellq_core.embedding import embedder as embedder_module
from cellq_core.embedding import passages, vectors
from cellq_core.embedding.embedder import Embedder
from cellq_core.embedding.files import find_files
from cellq_core.embedding.settings import DEFAULT_MODEL, ModelSettings
from cellq_core.errors import Unavailable
from tests.support.models import ModelServer
from tests.support.programs import clean_env, free_port


def embedder(**chosen):
    return closing(Embedder(ModelSettings(**chosen)))


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(
    st.lists(
        st.sampled_from(["word ", "End. ", "\n", "会" * 90, "x" * 300, "😀" * 60, " " * 200]), max_size=20
    )
)
def test_passages_fit_the_model_and_lose_nothing(pieces):
    text = "".join(pieces)
    cut = passages.split(text)
    assert max(len(passage.encode()) for passage in cut) <= passages.PASSAGE_BYTES
    assert "".join("".join(cut).split()) == "".join(text.split())


def test_servers_start_without_importing_a_model_or_numpy():
    program = """
import sys
from cellq_gateway import routing, server
from cellq_worker import main
from cellq_worker.cell import registry
from cellq_worker.jobs import chores
routing.route_table(), registry.discover(), chores.enabled_chores()
print(*{"numpy", "onnxruntime", "tokenizers", "huggingface_hub"} & sys.modules.keys())"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout == b"\n"


@pytest.mark.anyio
async def test_a_folder_that_gains_its_model_is_used_and_gives_the_hubs_vectors(tmp_path, monkeypatch):
    monkeypatch.setattr(embedder_module, "_RETRY_SECONDS", 0)
    with embedder(embedding_model=str(tmp_path)) as local, embedder() as default:
        assert await local.embed_if_prompt("a cat") is None
        with pytest.raises(Unavailable, match="holds no embedding model"):
            await local.embed(["a cat"], 60)
        assert not local.is_healthy
        for name, path in zip(("tokenizer.json", "model.onnx"), find_files(DEFAULT_MODEL)[:2], strict=True):
            (tmp_path / name).symlink_to(path)
        texts = ["a cat", "a kitten", "quarterly revenue"]
        cat, kitten, revenue = await local.embed(texts, 60)
        assert [cat] == await default.embed(texts[:1], 60)
        assert vectors.mean(cat) @ vectors.mean(kitten) > 0.6 > vectors.mean(cat) @ vectors.mean(revenue)
        assert local.is_healthy
        # Stored vectors carry this name, so any other would have them all computed again.
        assert cat.space == "onnx-afdb6f1a0e45b715/384"


@pytest.mark.anyio
async def test_a_download_that_hangs_holds_up_only_the_first_write(monkeypatch):
    with ModelServer() as server, embedder() as hanging:
        monkeypatch.setattr(embedder_module, "_DOWNLOAD_SECONDS", 0.1)
        monkeypatch.setattr(embedder_module, "_WRITE_SECONDS", 3600)
        monkeypatch.setattr(embedder_module, "find_files", lambda *_: server.ended.wait())
        assert [await hanging.embed_if_prompt("x") for _ in range(3)] == [None] * 3
        with pytest.raises(Unavailable, match="still being downloaded"):
            await hanging.embed(["x"], 0.05)


@pytest.mark.anyio
async def test_writes_leave_a_failing_endpoint_alone_and_its_errors_hold_no_secret():
    with (
        ModelServer() as server,
        embedder(embedding_model="toy", embedding_url=server.url, embedding_api_key="hush") as remote,
    ):
        server.status = 401
        assert [await remote.embed_if_prompt("x") for _ in range(3)] == [None] * 3
        assert [request.key for request in server.requests] == ["Bearer hush"]
        with pytest.raises(Unavailable, match=r"^The embedding endpoint answered 401 Unauthorized\.$"):
            await remote.embed(["x"], 60)
        server.status = 200
        short, long = await remote.embed(["tea", "Some tea. " * 2000], 60)
        assert (short.space, len(vectors.unpack(long))) == ("toy/16", 50)
        assert await remote.embed_if_prompt("tea") == short


@pytest.mark.parametrize(
    "half", [{"embedding_url": "http://x"}, {"summary_url": "http://x"}, {"summary_model": "x"}]
)
def test_an_endpoint_needs_its_models_name(half):
    with pytest.raises(ValidationError, match="_MODEL"):
        ModelSettings(**half)


def test_an_unreachable_hub_is_named_as_the_cause(tmp_path):
    program = f"from cellq_core.embedding.files import find_files; find_files({DEFAULT_MODEL!r})"
    env = clean_env(HF_HUB_CACHE=tmp_path, HF_ENDPOINT=f"http://127.0.0.1:{free_port()}")
    errors = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True).stderr
    assert f"Unavailable: The embedding model {DEFAULT_MODEL} could not be downloaded" in errors
    assert "Retrying" not in errors
