"""One contract for the directory bucket and for S3."""

import io
import os
import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

from cellq_core.errors import SetupError
from cellq_worker.storage.bucket import BucketError, open_bucket
from tests.support.buckets import SeaweedFS


@pytest.fixture(scope="module")
def seaweed(tmp_path_factory):
    with SeaweedFS(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(params=["directory", "s3"])
def bucket(request, tmp_path, monkeypatch):
    if request.param == "directory":
        return open_bucket((tmp_path / "bucket").as_uri())
    settings = request.getfixturevalue("seaweed").bucket(secrets.token_hex(4)).settings
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    return open_bucket(settings["CELLQ_BUCKET_URL"])


def test_of_several_creators_one_wins_and_all_learn_which(bucket):
    # SeaweedFS takes over ten seconds to settle a race, so there they take turns.
    with ThreadPoolExecutor(8 if bucket.directory else 1) as threads:
        seen = set(threads.map(lambda n: bucket.create("claims/1", b"%d" % n), range(8)))
    assert seen == {bucket.get("claims/1")} == {bucket.create("claims/1", b"late")}


def test_listing_and_deleting_keep_to_their_prefix(bucket):
    for path in ("a/1/x", "a/1/y/z", "a/10/x", "a/2", "ab/1"):
        bucket.put(path, io.BytesIO(path.encode()))
    assert bucket.prefixes("a/") == ["a/1/", "a/10/"]
    assert bucket.objects("a/", after="a/1/y/z") == ["a/10/x", "a/2"]
    for path in ("a/1/", "a/1/", "a/2", "a/2"):
        bucket.delete(path)
    assert bucket.objects("a/") == ["a/10/x"]
    assert bucket.exists("ab/1")
    assert (bucket.objects("none/"), bucket.prefixes("none/"), bucket.exists("none")) == ([], [], False)
    with pytest.raises(FileNotFoundError):
        bucket.get("a/2")


def test_a_directory_syncs_an_object_and_every_directory_above_it(tmp_path, monkeypatch):
    bucket, synced, fsync = open_bucket(tmp_path.as_uri()), set(), os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: (synced.add(os.fstat(descriptor).st_ino), fsync(descriptor))
    )
    bucket.create("a/b/c", b"data")
    assert synced == {(tmp_path / path).stat().st_ino for path in ("a/b/c", "a/b", "a", "")}


def test_a_directory_that_is_gone_is_not_an_empty_bucket(tmp_path):
    bucket = open_bucket((tmp_path / "bucket").as_uri())
    (tmp_path / "bucket").rmdir()
    with pytest.raises(BucketError):
        bucket.objects("shards/")


@pytest.mark.parametrize(
    "url", ["bucket", "file://relative", "gs://b", "s3://key:secret@b", "s3://b?regoin=x"]
)
def test_a_bad_url_is_refused_without_its_secrets(url):
    with pytest.raises(SetupError) as refusal:
        open_bucket(url)
    assert "secret" not in str(refusal.value)
