"""The one reading of an S3 bucket's settings: its endpoint, region, certificates and credentials.

obstore and Litestream each have their own idea of the `AWS_*` variables, and would go to different stores.
So botocore reads them, as it does for the AWS CLI, and both are told what it found. Calls block.
"""

import os
import ssl
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from botocore import exceptions
from botocore.config import Config
from botocore.credentials import Credentials, ReadOnlyCredentials
from botocore.session import Session

from cellq_core.errors import SetupError
from cellq_worker.storage import bucket
from cellq_worker.storage.bucket import BucketError

_CHECK_CREDENTIALS = "check the credentials (AWS_ACCESS_KEY_ID, AWS_SESSION_TOKEN, AWS_PROFILE or the role)"
_ADVICE = {
    "NoSuchBucket": "create the bucket, or check the bucket's URL and the endpoint",
    "AccessDenied": f"allow cellq to list, read, write and delete there, or {_CHECK_CREDENTIALS}",
}


class Location(NamedTuple):
    endpoint: str
    region: str


class AwsSettings:
    def __init__(self, endpoint: str | None, region: str | None) -> None:
        """Takes what the bucket's URL gives, which comes first. Sends no request."""
        self._endpoint = endpoint
        # Neither a session nor the renewal below is safe in two threads at once.
        self._lock = threading.RLock()
        self._credentials: Credentials | None = None
        self._files_read: list[bytes] = []
        with _setup_errors("The AWS settings cannot be read"):
            session = Session()
            # botocore leaves AWS_REGION to the CLI.
            self._region = region or os.environ.get("AWS_REGION") or session.get_config_variable("region")
            self.ca_bundle: Path | None = _checked_bundle(session.get_config_variable("ca_bundle"))
            self._session = self._new_session()

    def _new_session(self) -> Session:
        session, system = Session(), ssl.get_default_verify_paths()
        session.set_config_variable("region", self._region or "us-east-1")
        # By itself botocore trusts a list of its own, where obstore and Litestream trust the system's.
        trusted = self.ca_bundle or system.cafile or system.capath
        session.set_config_variable("ca_bundle", str(trusted) if trusted else True)
        return session

    def credentials(self) -> ReadOnlyCredentials:
        """botocore renews those that expire. It reads a file only once, so this watches for changes."""
        with self._lock:
            files = [
                _contents(self._session.get_config_variable(n)) for n in ("config_file", "credentials_file")
            ]
            if self._credentials is None:
                self._credentials, self._files_read = self._session.get_credentials(), files
            elif files != self._files_read:
                # A file that is half written changes nothing, and least of all whose credentials these are.
                with suppress(exceptions.BotoCoreError):
                    sources = self._new_session().get_component("credential_provider")
                    if renewed := sources.get_provider(self._credentials.method).load():
                        self._credentials, self._files_read = renewed, files
            credentials = self._credentials
        if credentials is None:
            raise SetupError(
                "No credentials were found for the bucket: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                "or AWS_PROFILE, or give this machine a role."
            )
        return credentials.get_frozen_credentials()

    def client(self, region: str | None = None) -> Any:
        """botocore's own S3 client, for the few requests that obstore cannot make."""
        keys = self.credentials()
        config = Config(
            s3={"addressing_style": "path"},
            connect_timeout=5,
            read_timeout=bucket.STALL_SECONDS,
            retries={"total_max_attempts": 1},
        )
        # botocore refuses a host with an underscore, which containers often have.
        stand_in = self._endpoint and self._endpoint.replace("_", "x")

        def to_the_endpoint(request: Any, **_: Any) -> None:
            request.url = request.url.replace(stand_in, self._endpoint, 1)

        with self._lock:
            client = self._session.create_client(
                "s3",
                region,
                endpoint_url=stand_in,
                aws_access_key_id=keys.access_key,
                aws_secret_access_key=keys.secret_key,
                aws_session_token=keys.token,
                config=config,
            )
        if stand_in != self._endpoint:
            client.meta.events.register("before-sign", to_the_endpoint)
        return client

    def locate(self, name: str, prefix: str) -> Location:
        """Try the settings with one listing. Raises `SetupError`, or `BucketError` if the bucket is away."""
        with _setup_errors("The bucket's credentials cannot be had"):
            self.credentials()
        regions: list[str] = []

        def note_region(request: Any, region_name: str, **_: Any) -> None:
            regions.append(request.context.get("signing", {}).get("region") or region_name)

        with _setup_errors("The bucket's endpoint or region is not valid"):
            client = self.client()
        subject = f"The bucket {name} at {self._endpoint or client.meta.endpoint_url} cannot be used"
        with closing(client), _setup_errors(subject):
            # A store that wants another region says so, and botocore asks again.
            client.meta.events.register("before-sign", note_region)
            client.list_objects_v2(Bucket=name, Prefix=prefix, MaxKeys=1)
            with closing(self.client(regions[-1])) as final:
                return Location((self._endpoint or final.meta.endpoint_url).rstrip("/"), regions[-1])


def _contents(path: str) -> bytes:
    with suppress(OSError):
        return Path(path).expanduser().read_bytes()
    return b""


def _checked_bundle(setting: str | None) -> Path | None:
    if not setting:
        return None
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path := Path(setting).expanduser())
    except OSError as error:
        raise SetupError(
            f"{setting} cannot be used ({error}): set AWS_CA_BUNDLE to a file of certificates in PEM."
        ) from None
    return path.absolute()


def is_refusal(error: Exception) -> bool:
    """Whether a store has answered one of botocore's requests, and would answer the same again."""
    if not isinstance(error, exceptions.ClientError):
        return False
    status = error.response["ResponseMetadata"]["HTTPStatusCode"]
    # Credentials that are stale at the very first request are a wrong setting.
    return (code := error.response["Error"].get("Code", "")) == "ExpiredToken" or bucket.is_refusal(
        status, code
    )


@contextmanager
def _setup_errors(subject: str) -> Iterator[None]:
    """Tell a wrong setting, which ends the process, from an outage, which it waits out."""
    try:
        yield
    except SetupError:
        raise
    except exceptions.ClientError as error:
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        if not is_refusal(error):
            raise BucketError(f"the bucket failed: {error}") from None
        usual = _CHECK_CREDENTIALS if status in (400, 401, 403) else "check the bucket's URL and the endpoint"
        advice = _ADVICE.get(error.response["Error"].get("Code", ""), usual)
        raise SetupError(f"{subject} ({str(error).rstrip('.')}): {advice}.") from None
    except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            advice = "check the endpoint, or set AWS_CA_BUNDLE to the certificate of its authority"
        elif "WRONG_VERSION_NUMBER" in str(error):
            advice = "the endpoint does not speak TLS, so start it with http://"
        else:
            raise BucketError(f"the bucket failed: {error}") from None
        raise SetupError(f"{subject} ({error}): {advice}.") from None
    except Exception as error:
        # botocore lets out many kinds: of a file that is missing, a bad URL, a program's output.
        raise SetupError(f"{subject}: {str(error).strip().rstrip('.')}.") from None
