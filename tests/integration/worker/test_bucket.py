"""One contract for the directory bucket and for S3."""

import io
import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx
import pytest

from cellq_core.errors import SetupError
from cellq_core.identity import DEFAULT_WORKSPACE, cell_name
from cellq_worker.storage.aws import AwsSettings
from cellq_worker.storage.bucket import BucketError, check_create_only
from cellq_worker.storage.opening import open_bucket
from tests.support.aws_mock import use_only
from tests.support.buckets import SeaweedFS
from tests.support.fleet import Fleet
from tests.support.redis_servers import RedisServer
from tests.support.replicas import replicating


@pytest.fixture(scope="module")
def seaweed(tmp_path_factory):
    with SeaweedFS(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(params=["directory", "s3"])
def bucket(request, tmp_path, monkeypatch):
    if request.param == "directory":
        return open_bucket((tmp_path / "bucket").as_uri())
    settings = request.getfixturevalue("seaweed").bucket(secrets.token_hex(4)).settings
    use_only(monkeypatch, **settings)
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


def test_the_check_of_create_only_put_passes_and_leaves_nothing(bucket):
    check_create_only(bucket)
    assert (bucket.objects(""), bucket.prefixes("")) == ([], [])


def endpoint_of(settings):
    return settings["CELLQ_BUCKET_URL"].partition("endpoint=")[2].partition("&")[0]


@pytest.mark.anyio
async def test_a_profile_alone_leads_both_clients_to_one_prefix(seaweed, monkeypatch, tmp_path):
    settings = seaweed.bucket("").settings
    (tmp_path / "config").write_text(
        f"[profile ours]\nendpoint_url={endpoint_of(settings)}\n"
        "aws_access_key_id={AWS_ACCESS_KEY_ID}\naws_secret_access_key={AWS_SECRET_ACCESS_KEY}\n".format(
            **settings
        )
    )
    use_only(monkeypatch, AWS_PROFILE="ours", AWS_CONFIG_FILE=tmp_path / "config")
    with replicating(open_bucket("s3://cellq/a%20b/%E4%BC%9A+{}%25"), tmp_path) as rig:
        await rig.round_trip(await rig.round_trip())


def test_a_wrong_secret_is_a_mistake_and_no_outage(seaweed, monkeypatch):
    settings = seaweed.bucket("any").settings
    use_only(monkeypatch, **settings | {"AWS_SECRET_ACCESS_KEY": "wrong"})
    with pytest.raises(SetupError, match=r"SignatureDoesNotMatch.*check the credentials"):
        open_bucket(settings["CELLQ_BUCKET_URL"]).exists("a")


def test_the_parts_of_an_upload_that_was_cut_short_are_erased_with_their_cell(seaweed, monkeypatch, tmp_path):
    bucket = seaweed.bucket("parts")
    use_only(monkeypatch, **bucket.settings)
    cell, file = cell_name(DEFAULT_WORKSPACE, "c"), "0000/0000000000000001-0000000000000001.ltx"
    # A successor's uploads, and another cluster's, are not this owner's to end.
    others = {
        f"parts/cells/0/{cell}.999.1/{file}",
        f"parts/shards/0/0000000999/{file}",
        f"parts2/cells/0/{file}",
    }
    with (
        closing(AwsSettings(endpoint_of(bucket.settings), None).client()) as s3,
        RedisServer(tmp_path / "redis") as redis,
        Fleet(tmp_path, redis, bucket, CELLQ_SHARDS="1", CELLQ_ERASE_SECONDS="10") as fleet,
        httpx.Client(base_url=f"{fleet.url}/api/v1", trust_env=False, timeout=60) as http,
    ):

        def unfinished():
            return {upload["Key"] for upload in s3.list_multipart_uploads(Bucket="cellq").get("Uploads", [])}

        http.post("/cells", json={"id": "c"}).raise_for_status()
        for key in (*others, f"parts/cells/0/{cell}.1.77/{file}", f"parts/shards/0/0000000000/{file}"):
            upload = s3.create_multipart_upload(Bucket="cellq", Key=key)["UploadId"]
            with suppress(s3.exceptions.NoSuchUpload):
                s3.upload_part(Bucket="cellq", Key=key, UploadId=upload, PartNumber=1, Body=b"private")
        http.delete("/cells/c").raise_for_status()
        fleet.wait_for_status(lambda shard: not shard.pending_erasures, "the erasure")
        assert unfinished() == others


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
    "url",
    [
        "bucket",
        "file://relative",
        "gs://b",
        "s3://key:secret@b",
        "s3://b?regoin=x",
        "s3://b/a//b",
        "s3://b?endpoint=http://key:secret@127.0.0.1",
    ],
)
def test_a_bad_url_is_refused_without_its_secrets(url):
    with pytest.raises(SetupError) as refusal:
        open_bucket(url)
    assert "secret" not in str(refusal.value)
