"""obstore and Litestream follow one reading of the AWS settings, and put up with the same stores."""

import asyncio
import hashlib
import io
import json
import os
import secrets
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import httpx
import pytest

from cellq_core.errors import SetupError
from cellq_worker.storage import bucket as buckets
from cellq_worker.storage import credentials, litestream
from cellq_worker.storage.bucket import BucketError, BucketRefusal, check_create_only
from cellq_worker.storage.opening import open_bucket
from tests.support.aws_mock import KEYS, AwsMock, use_only
from tests.support.programs import clean_env, find_program, free_port, run_cellq, wait_until
from tests.support.redis_servers import RedisServer
from tests.support.replicas import replicating

pytestmark = pytest.mark.anyio


@pytest.fixture
def aws(monkeypatch):
    with AwsMock() as mock:
        use_only(monkeypatch, **KEYS)
        yield mock


async def test_a_session_token_is_used(aws, monkeypatch, tmp_path):
    aws.valid = {KEYS["AWS_ACCESS_KEY_ID"]: "a-token"}
    monkeypatch.setenv("AWS_SESSION_TOKEN", "a-token")
    with replicating(open_bucket(aws.bucket_url), tmp_path) as rig:
        await rig.round_trip()


def use_source(source, aws, monkeypatch, folder):
    """Get credentials from `source`. Returns what its user does when they have expired."""
    role = "arn:aws:iam::123456789012:role/cellq"
    variables = {"AWS_CONFIG_FILE": folder / "config", "AWS_SHARED_CREDENTIALS_FILE": folder / "credentials"}
    profile = {
        "role": f"role_arn={role}\nsource_profile=base\n[profile base]\naws_access_key_id=k\n"
        "aws_secret_access_key=s",
        "sso": "sso_start_url=a-portal\nsso_region=us-east-1\nsso_account_id=1\nsso_role_name=cellq",
        "process": f"credential_process=cat {folder}/printed",
    }
    (folder / "config").write_text(f"[profile ours]\n{profile.get(source, '')}\n")
    (folder / "identity").write_text("an-identity")
    if source == "sso":
        monkeypatch.setenv("HOME", str(folder))
        monkeypatch.setattr("botocore.credentials.SSOProvider._SSO_TOKEN_CACHE_DIR", str(folder))
        login = {"accessToken": "a-login", "expiresAt": "2099-01-01T00:00:00Z"}
        (folder / f"{hashlib.sha1(b'a-portal').hexdigest()}.json").write_text(json.dumps(login))
    variables |= {
        "container": {"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{aws.url}/container"},
        "web identity": {"AWS_ROLE_ARN": role, "AWS_WEB_IDENTITY_TOKEN_FILE": folder / "identity"},
    }.get(source, {"AWS_PROFILE": "ours"})
    use_only(monkeypatch, AWS_ENDPOINT_URL=aws.url, AWS_METADATA_ENDPOINT=aws.url, **variables)

    def renew():
        if source == "process":
            (folder / "printed").write_text(json.dumps(aws.issue() | {"Version": 1}))
        elif source == "file":
            (folder / "credentials").write_text(
                "[ours]\naws_access_key_id={AccessKeyId}\naws_secret_access_key={SecretAccessKey}\n"
                "aws_session_token={SessionToken}\n".format(**aws.issue())
            )

    renew()
    return renew


@pytest.mark.parametrize("source", ["role", "web identity", "sso", "container", "process", "file"])
async def test_credentials_that_expire_are_renewed_under_a_lasting_registration(
    aws, monkeypatch, tmp_path, source
):
    # With so little life left, they are due for renewal as soon as they are given.
    aws.life_seconds = 30
    monkeypatch.setattr(credentials, "LOAN", timedelta(seconds=0.2))
    renew = use_source(source, aws, monkeypatch, tmp_path)
    with replicating(open_bucket(aws.bucket_url), tmp_path) as rig:
        registration = await rig.round_trip()
        aws.valid.clear()
        renew()
        await asyncio.sleep(0.3)
        await rig.round_trip(registration)


async def test_a_half_written_credentials_file_changes_nothing(aws, monkeypatch, tmp_path):
    monkeypatch.setattr(credentials, "LOAN", timedelta(0))
    use_source("file", aws, monkeypatch, tmp_path)
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{aws.url}/container")
    bucket = open_bucket(aws.bucket_url)
    bucket.create("a", b"a")
    for half in ("", "[ou", "[ours]\naws_access_key_id=k\n"):
        (tmp_path / "credentials").write_text(half)
        assert bucket.get("a") == b"a"
    assert aws.issued == 1


async def test_many_registrations_fetch_credentials_once_and_leave_few_connections(
    aws, monkeypatch, tmp_path
):
    monkeypatch.setattr(litestream, "_BRIEF_REGISTRATIONS", 5)
    use_source("container", aws, monkeypatch, tmp_path)
    with replicating(open_bucket(aws.bucket_url), tmp_path) as rig:
        for number in range(17):
            await rig.sync(registration := await rig.daemon.register(rig.path, f"{number}/", brief=True))
            await rig.daemon.unregister(registration)
        assert aws.issued == 1
        wait_until(lambda: sum(each.by_litestream for each in [*aws.connections]) == 2, "them to close", 10)


def test_the_lent_credentials_are_for_litestream_alone(aws):
    env = open_bucket(aws.bucket_url).litestream_env()
    url, password = env["AWS_CONTAINER_CREDENTIALS_FULL_URI"], env["AWS_CONTAINER_AUTHORIZATION_TOKEN"]
    assert url.startswith("http://127.0.0.1:")
    with httpx.Client(trust_env=False) as http:
        assert http.get(url).status_code == http.get(url, headers={"Authorization": "x"}).status_code == 403
        assert http.get(url, headers={"Authorization": password}).json()["SecretAccessKey"] == "a-secret"


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    new = [find_program("openssl"), "req", "-x509", "-nodes", "-days", "2"]
    new += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    authority = ["-subj", "/CN=authority", "-addext", "keyUsage=keyCertSign"]
    server = ["-subj", "/CN=store", "-CA", "ca.pem", "-CAkey", "ca.key"]
    server += ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    for name, options in (("ca", authority), ("store", server)):
        files = ["-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run([*new, *options, *files], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.mark.parametrize("setting", ["AWS_CA_BUNDLE", "SSL_CERT_FILE", "the profile", None])
async def test_a_private_authority_is_trusted_only_if_it_is_named(
    certificates, monkeypatch, tmp_path, setting
):
    (tmp_path / "config").write_text(f"[default]\nca_bundle={certificates}/ca.pem\n")
    named = {"the profile": {"AWS_CONFIG_FILE": tmp_path / "config"}, None: {"AWS_CA_BUNDLE": ""}}
    use_only(monkeypatch, **KEYS, **named.get(setting, {setting: certificates / "ca.pem"}))
    with AwsMock(certificates / "store.pem", certificates / "store.key") as aws:
        if setting is None:
            with pytest.raises(SetupError, match="set AWS_CA_BUNDLE"):
                open_bucket(aws.bucket_url).exists("a")
            return
        with replicating(open_bucket(aws.bucket_url), tmp_path) as rig:
            await rig.round_trip()


@pytest.mark.parametrize("first", ["url", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "profile"])
async def test_everything_goes_to_the_first_endpoint_and_nothing_to_another(
    aws, monkeypatch, tmp_path, first
):
    order = [
        "url",
        "AWS_ENDPOINT_URL_S3",
        "AWS_ENDPOINT_URL",
        "profile",
        "AWS_ENDPOINT",
        "LITESTREAM_S3_ENDPOINT",
    ]
    with AwsMock() as other:
        endpoints = dict.fromkeys(order[order.index(first) :], other.url) | {first: aws.url}
        query = f"?endpoint={endpoints.pop('url')}" if first == "url" else ""
        (tmp_path / "config").write_text(f"[default]\nendpoint_url={endpoints.pop('profile')}\n")
        use_only(monkeypatch, AWS_CONFIG_FILE=tmp_path / "config", **KEYS, **endpoints)
        with replicating(open_bucket(f"s3://cellq/root{query}"), tmp_path) as rig:
            await rig.round_trip()
        assert other.requests == []


@pytest.mark.parametrize("variable", ["AWS_REGION", "AWS_DEFAULT_REGION", None])
async def test_with_no_region_in_the_url_it_is_the_environments_or_the_stores(
    aws, monkeypatch, tmp_path, variable
):
    aws.region = "eu-west-1"
    if variable:
        monkeypatch.setenv(variable, "eu-west-1")
    bucket = open_bucket(f"s3://cellq/root?endpoint={aws.url}")
    bucket.litestream_env()
    assert len(aws.requests) == (1 if variable else 2)
    with replicating(bucket, tmp_path) as rig:
        await rig.round_trip()


async def test_a_host_with_an_underscore_is_reached_through_the_proxy(aws, monkeypatch, tmp_path):
    hosts = set()
    aws.meddle = lambda request: hosts.add(request.headers["Host"])
    for name in ("http_proxy", "HTTP_PROXY"):
        monkeypatch.setenv(name, aws.url)
    with replicating(open_bucket("s3://cellq?endpoint=http://a_store.invalid:9000"), tmp_path) as rig:
        await rig.round_trip()
    assert hosts == {"a_store.invalid:9000"}


@pytest.mark.parametrize(
    ("url", "variables", "sentence"),
    [
        ("s3://cellq?endpoint={}", {"AWS_PROFILE": "ours"}, r"profile \(ours\) could not be found"),
        ("s3://cellq?endpoint={}", {"AWS_CA_BUNDLE": "/no/such.pem"}, "set AWS_CA_BUNDLE"),
        ("s3://cellq?endpoint={}", {"AWS_CA_BUNDLE": __file__}, "set AWS_CA_BUNDLE"),
        ("s3://cellq?endpoint={}", {"AWS_ACCESS_KEY_ID": ""}, "No credentials"),
        ("s3://cellq?endpoint={}", {"AWS_SECRET_ACCESS_KEY": ""}, "AWS_SECRET_ACCESS_KEY"),
        ("s3://cellq?endpoint={}", {"AWS_SESSION_TOKEN": "old"}, "check the credentials"),
        ("s3://cellq?endpoint={}&region=a/b", {}, "region"),
        ("s3://other?endpoint={}", {}, "create the bucket"),
        ("s3://cellq", {"AWS_ENDPOINT_URL_S3": "no scheme"}, "Invalid endpoint"),
    ],
)
def test_a_wrong_setting_is_named_at_the_first_call(aws, monkeypatch, url, variables, sentence):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SetupError, match=sentence) as refusal:
        open_bucket(url.format(aws.url)).exists("a")
    assert "a-secret" not in str(refusal.value)


def test_an_outage_at_the_first_call_is_waited_out(aws):
    with pytest.raises(BucketError):
        open_bucket(f"s3://cellq?endpoint=http://127.0.0.1:{free_port()}").exists("a")
    bucket = open_bucket(aws.bucket_url)
    aws.meddle = lambda request: request.refuse(503, "SlowDown")
    with pytest.raises(BucketError):
        bucket.exists("a")
    aws.meddle = lambda request: False
    assert not bucket.exists("a")


def test_a_token_that_has_run_out_is_named_but_not_shown(aws):
    bucket = open_bucket(aws.bucket_url)
    bucket.create("a", b"a")
    aws.meddle = lambda request: request.refuse(400, "ExpiredToken", Token="a-token")
    with pytest.raises(BucketError, match="ExpiredToken") as failure:
        bucket.get("a")
    assert "a-token" not in str(failure.value)


@pytest.mark.parametrize("variables", [{}, {"AWS_SERVER_SIDE_ENCRYPTION": "aws:kms"}])
async def test_a_kms_key_encrypts_what_litestream_stores_too(aws, monkeypatch, tmp_path, variables):
    use_only(monkeypatch, **KEYS, **variables, AWS_SSE_KMS_KEY_ID="alias/a key&more")
    puts, header = set(), "x-amz-server-side-encryption"
    aws.meddle = lambda r: (
        r.command == "PUT"
        and puts.add((r.by_litestream, r.headers[header], r.headers[f"{header}-aws-kms-key-id"]))
    )
    with replicating(open_bucket(aws.bucket_url), tmp_path) as rig:
        rig.bucket.create("a", b"a")
        await rig.round_trip()
    assert puts == {(by_litestream, "aws:kms", "alias/a key&more") for by_litestream in (True, False)}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AWS_SERVER_SIDE_ENCRYPTION", "AES256"),
        ("AWS_SERVER_SIDE_ENCRYPTION", "aws:kms"),
        ("AWS_SERVER_SIDE_ENCRYPTION", ""),
        ("AWS_SSE_BUCKET_KEY_ENABLED", "true"),
        ("AWS_SSE_CUSTOMER_KEY_BASE64", "aHVzaA=="),
        ("AWS_CHECKSUM_ALGORITHM", "SHA256"),
        ("AWS_REQUEST_PAYER", "requester"),
        ("AWS_S3_EXPRESS", "true"),
        ("AWS_UNSIGNED_PAYLOAD", "true"),
        ("ALL_PROXY", "{}"),
    ],
)
def test_a_variable_that_only_obstore_would_follow_is_refused(aws, monkeypatch, name, value):
    for proxy in [each for each in os.environ if each.lower().endswith("_proxy")]:
        monkeypatch.delenv(proxy)
    monkeypatch.setenv(name, value.format(aws.url))
    with pytest.raises(SetupError, match=f"^{name} would apply to only some"):
        open_bucket(aws.bucket_url).create("a", b"a")
    assert aws.objects == {}


@pytest.mark.parametrize(
    ("status", "code", "is_final"),
    [(400, "InvalidRequest", True), (403, "AccessDenied", True), (400, "ExpiredToken", False)],
)
async def test_both_clients_tell_a_refusal_from_a_passing_failure(aws, tmp_path, status, code, is_final):
    aws.meddle = lambda request: request.command == "PUT" and request.refuse(status, code)
    with replicating(open_bucket(aws.bucket_url), tmp_path) as rig:
        with pytest.raises(OSError, match=code) as by_obstore:
            rig.bucket.create("a", b"a")
        with pytest.raises(OSError, match=code) as by_litestream:
            await rig.round_trip()
    assert [isinstance(each.value, BucketRefusal) for each in (by_obstore, by_litestream)] == [is_final] * 2


def ignore_the_condition(request):
    del request.headers["If-None-Match"]


@pytest.mark.parametrize(
    ("meddle", "sentence"),
    [
        (ignore_the_condition, "ignores create-only PUT"),
        (lambda r: "If-None-Match" in r.headers and r.refuse(501, "NotImplemented"), "supports create-only"),
        (lambda r: r.command == "PUT" and r.refuse(403, "AccessDenied"), "allow cellq"),
    ],
)
def test_a_store_without_create_only_put_is_refused_and_left_empty(aws, meddle, sentence):
    aws.meddle = meddle
    with pytest.raises(SetupError, match=sentence):
        check_create_only(open_bucket(aws.bucket_url))
    assert aws.objects == {}


def test_a_worker_does_not_start_on_a_store_that_ignores_create_only_put(aws, tmp_path):
    aws.meddle = ignore_the_condition
    with RedisServer(tmp_path / "redis") as redis:
        env = clean_env(CELLQ_REDIS_URL=redis.url, **aws.settings)
        worker = run_cellq("worker", "--data", tmp_path / "worker", env=env, timeout=60)
    assert worker.returncode == 1
    assert "ignores create-only PUT" in worker.stderr
    assert aws.objects == {}


def test_a_transfer_may_take_longer_than_a_stall(aws, monkeypatch):
    monkeypatch.setattr(buckets, "STALL_SECONDS", 2)
    bucket, data = open_bucket(aws.bucket_url), os.urandom(2 * 2**20)
    bucket.create("old/1", data)
    aws.requests.clear()
    aws.meddle = lambda request: setattr(request, "pause_seconds", 0.08 if request.command == "PUT" else 0.3)
    with ThreadPoolExecutor() as threads:
        calls = (bucket.put, "new", io.BytesIO(data)), (bucket.get, "old/1"), (bucket.objects, "old/")
        assert list(threads.map(lambda call: call[0](*call[1:]), calls)) == [None, data, ["old/1"]]
    assert len(aws.requests) == 3, "something was tried again"


@pytest.mark.parametrize("before", ["its answer", "its end"])
def test_a_download_that_stalls_fails(aws, monkeypatch, before):
    bucket = open_bucket(aws.bucket_url)
    aws.objects["root/a"] = bytes(1000)
    bucket.replica_url("settled/")
    monkeypatch.setattr(buckets, "STALL_SECONDS", 0.1)
    aws.meddle = {
        "its answer": lambda request: aws.closing.wait(100),
        "its end": lambda request: setattr(request, "pause_seconds", 100),
    }[before]
    with pytest.raises(BucketError):
        bucket.get("a")


async def test_an_upload_of_litestreams_is_waited_for_until_it_has_stalled(aws, monkeypatch, tmp_path):
    with replicating(open_bucket(aws.bucket_url), tmp_path) as rig:
        registration = await rig.round_trip()
        aws.meddle = lambda request: request.command == "PUT" and aws.closing.wait(100)
        rig.append()
        with monkeypatch.context() as hurried:
            hurried.setattr(litestream, "_CALL_SECONDS", 0.2)
            with pytest.raises(ConnectionError):
                await rig.sync(registration)
            assert registration.alive
            hurried.setattr(buckets, "STALL_SECONDS", 0.3)
            with pytest.raises(litestream.LitestreamError, match="stalled"):
                await rig.sync(registration)
        assert not registration.alive
        aws.meddle = lambda request: False
        await rig.round_trip(await rig.daemon.register(rig.path, "two/"))


async def test_a_large_file_goes_up_in_one_request_so_that_no_part_can_be_left(aws, tmp_path):
    with replicating(open_bucket(aws.bucket_url), tmp_path) as rig:
        for _ in range(7):
            rig.append(b'"%s"' % secrets.token_urlsafe(750_000).encode())
        await rig.round_trip()
    assert max(map(len, aws.objects.values())) > 6 * 2**20
    assert "POST" not in {method for method, _ in aws.requests}


def test_a_store_that_will_not_list_uploads_does_not_hold_up_erasure(aws, caplog):
    aws.meddle = lambda request: "uploads" in request.query and request.refuse(403, "AccessDenied")
    bucket = open_bucket(aws.bucket_url)
    for _ in range(2):
        bucket.abort_uploads("cells/", bool)
    assert caplog.messages == ["unfinished uploads cannot be listed or erased"]
