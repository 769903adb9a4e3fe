"""Local models are used as they declare, and are named by all that makes their vectors."""

import asyncio
import subprocess
import sys
from contextlib import closing
from itertools import count

import msgspec
import numpy as np
import pytest

from cellq_core.api.memory.commands import Embedding
from cellq_core.embedding import files as files_module
from cellq_core.embedding import vectors
from cellq_core.embedding.embedder import Embedder
from cellq_core.embedding.settings import DEFAULT_MODEL, DEFAULT_REVISION, ModelSettings
from cellq_core.errors import Unavailable
from tests.support.programs import clean_env
from tests.unit.memory.toy_model import WORDS, Hub, declaring, model_files

CLS = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
PROMPTS = {"query": "ask ", "document": "", "passage": "doc "}
REVERSED = np.eye(len(WORDS))[::-1]


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


@pytest.fixture
def load(tmp_path):
    folders = (tmp_path / str(number) for number in count())

    def load(files, **chosen):
        chosen = {f"embedding_{name}": value for name, value in chosen.items()}
        return closing(Embedder(ModelSettings(embedding_model=str(write(next(folders), files)), **chosen)))

    return load


@pytest.fixture
def embed(load):
    def embed(files, *query, **chosen):
        with load(files, **chosen) as embedder:
            return asyncio.run(embedder.embed(["tea tea car"], 60, *query))[0]

    return embed


def words_in(embedding):
    """The words that the vector is the sum of."""
    vector = vectors.mean(embedding)
    times = np.rint(vector / vector[vector > 0].min()).astype(int)
    return " ".join(np.repeat(WORDS, times))


@pytest.mark.parametrize(
    ("declared", "chosen", "expected"),
    [
        ({}, {}, "cls tea tea car"),
        (declaring(CLS, ["Transformer", "Pooling", "Normalize"]), {}, "cls"),
        (declaring({"pooling_mode": "lasttoken"}), {}, "car"),
        (declaring({"pooling_mode": ["max"]}), {}, "cls tea car"),
        ({}, {"pooling": "cls"}, "cls"),
        (declaring(CLS, ["Dense"]), {"pooling": "mean"}, "cls tea tea car"),
        (model_files(pools_itself=True) | declaring(CLS, ["Dense"]), {}, "cls tea car"),
        (model_files(pools_itself=True), {"pooling": "cls"}, "cls"),
    ],
)
def test_tokens_are_pooled_as_the_model_or_a_setting_says(embed, declared, chosen, expected):
    assert words_in(embed(model_files() | declared, **chosen)) == expected


@pytest.mark.parametrize(
    ("declared", "chosen", "passage", "query"),
    [
        (declaring(prompts=PROMPTS), {}, "cls doc", "cls ask"),
        (declaring(prompts={"query": "ask "}), {}, "cls", "cls ask"),
        (declaring(prompts={"any": "doc "}, default_prompt_name="any"), {}, "cls doc", "cls doc"),
        (declaring({"include_prompt": False}, prompts=PROMPTS), {}, "", ""),
        (
            declaring(prompts=PROMPTS),
            {"query_prefix": "doc ", "passage_prefix": "ask "},
            "cls ask",
            "cls doc",
        ),
    ],
)
def test_passages_and_queries_get_their_prefixes(embed, declared, chosen, passage, query):
    files = model_files() | declared
    assert words_in(embed(files, **chosen)) == f"{passage} tea tea car".strip()
    assert words_in(embed(files, True, **chosen)) == f"{query} tea tea car".strip()


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (declaring({"pooling_mode": "weightedmean"}), "weightedmean pooling.*CELLQ_EMBEDDING_POOLING"),
        (declaring(CLS, ["Transformer", "Pooling", "Dense"]), r"cls\+Dense pooling"),
        ({"modules.json": b"<html>"}, r"modules\.json is not JSON"),
        ({"onnx/model.onnx": model_files(data_file="more")["onnx/model.onnx"]}, "lacks more"),
    ],
)
def test_a_model_that_cannot_be_used_as_it_asks_is_refused(embed, files, cause):
    with pytest.raises(Unavailable, match=cause):
        embed(model_files() | files)


def test_the_space_changes_with_all_that_changes_stored_vectors_and_with_nothing_else(embed):
    plain = model_files()
    different = [
        embed(plain),
        embed(model_files(REVERSED)),
        embed(model_files(words=("cls", "ask", "doc", "car", "tea", "unknown"))),
        embed(model_files(data_file="model.onnx_data")),
        embed(model_files(REVERSED, data_file="model.onnx_data")),
        embed(plain | declaring(CLS)),
        embed(plain | declaring(prompts=PROMPTS)),
        embed(plain | declaring({"include_prompt": False}, prompts=PROMPTS)),
        embed(plain, passage_prefix="ask "),
    ]
    assert len({each.space for each in different}) == len(different)
    assert embed(plain | declaring({"pooling_mode": "mean"}), query_prefix="ask ") == different[0]
    assert embed(plain, pooling="cls") == embed(plain | declaring(CLS))


def test_a_data_files_name_is_found_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(files_module, "_BLOCK_BYTES", 3)
    folder = write(tmp_path, model_files(data_file="model.onnx_data"))
    assert files_module.find_files(str(folder)).data == [folder / "onnx/model.onnx_data"]


def test_a_text_that_a_local_model_breaks_on_fails_alone(load):
    table = np.eye(len(WORDS))
    table[WORDS.index("car")] = np.nan
    # The last word has no row in the table.
    with load(model_files(table, words=(*WORDS, "dog"))) as embedder:
        results = asyncio.run(embedder.embed_each(["car", "tea", "dog"], 60))
        assert [isinstance(each, Embedding) for each in results] == [False, True, False]
        assert embedder.is_healthy


@pytest.fixture
def hub():
    with Hub() as started:
        yield started


def on_machine(hub, home, model="toy/model", **settings):
    """In a process of its own, since the hub's client reads its settings once."""
    program = """
import asyncio, msgspec
from cellq_core.embedding.embedder import Embedder, ModelSettings
print(msgspec.json.encode(asyncio.run(Embedder(ModelSettings()).embed(["tea tea car"], 60))[0]).decode())"""
    env = clean_env(
        HF_HOME=home, HF_HUB_CACHE=home, HF_ENDPOINT=hub.url, CELLQ_EMBEDDING_MODEL=model, **settings
    )
    ran = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return words_in(msgspec.json.decode(ran.stdout, type=Embedding))


def test_a_download_has_all_of_one_commit_and_stays_when_the_hub_moves(hub, tmp_path):
    first = hub.push(model_files(data_file="model.onnx_data") | declaring(CLS))
    assert on_machine(hub, tmp_path / "a") == "cls"
    hub.push(model_files())
    hub.requests.clear()
    assert (on_machine(hub, tmp_path / "a"), hub.requests) == ("cls", [])
    assert on_machine(hub, tmp_path / "b", CELLQ_EMBEDDING_REVISION=first) == "cls"


def test_the_default_model_is_pinned(hub, tmp_path):
    hub.push(model_files(), DEFAULT_REVISION)
    hub.push(model_files(REVERSED))
    assert on_machine(hub, tmp_path, DEFAULT_MODEL) == "cls tea tea car"


def test_a_cache_with_just_weights_and_tokenizer_works_offline_and_is_completed_online(hub, tmp_path):
    commit = hub.push(model_files() | declaring(CLS))
    hub.push(model_files(REVERSED))
    cached = {f"snapshots/{commit}/{name}": data for name, data in model_files().items()}
    write(tmp_path / "models--toy--model", cached | {"refs/main": commit.encode()})
    assert (on_machine(hub, tmp_path, HF_HUB_OFFLINE=1), hub.requests) == ("cls tea tea car", [])
    assert on_machine(hub, tmp_path) == "cls"
