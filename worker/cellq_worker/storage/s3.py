"""A bucket on S3. Litestream uploads the replicas, obstore does the rest, and `aws.py` tells both how."""

import html
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import timedelta
from functools import cached_property
from typing import IO, Any
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from obstore.exceptions import AlreadyExistsError, BaseError, PermissionDeniedError
from obstore.store import S3Store

from cellq_core.errors import SetupError
from cellq_worker.storage import bucket, s3_options
from cellq_worker.storage.aws import AwsSettings, Location, is_refusal
from cellq_worker.storage.bucket import Bucket, BucketError, BucketRefusal
from cellq_worker.storage.credentials import ObstoreCredentials, lend_to_litestream

log = logging.getLogger(__name__)

# The most that S3 takes in one PUT. An upload in parts that is cut short leaves its parts behind, where no
# listing of objects shows them, and not every store or policy lets them be found.
PART_BYTES = 5 * 2**30
_SIZE_STEP_BYTES = 2 * 2**20


def _failure(error: BaseError) -> BucketError:
    """With the store's code and message. The rest of its answer can repeat a session token."""

    def find(pattern: str) -> str:
        return match[1] if (match := re.search(pattern, str(error))) else ""

    # The time that the request took would make each failure look like a new one.
    request = re.sub(r" in [\d.]+[nµm]?s\b", "", re.split(r"[<\n]", str(error))[0]).rstrip(": ")
    code, message = find(r"<Code>([\w.]+)"), html.unescape(find(r"<Message>([^<\n]{1,400})")).rstrip(".")
    status = 403 if isinstance(error, PermissionDeniedError) else int(find(r"status code: (\d+)") or 0)
    kind = BucketRefusal if bucket.is_refusal(status, code) else BucketError
    return kind(": ".join(filter(None, dict.fromkeys(("the bucket failed", request, code, message)))))


class S3Bucket(Bucket):
    def __init__(self, name: str, root: str, query: str, checksums: bool) -> None:
        options = dict(parse_qsl(query))
        if unknown := options.keys() - {"endpoint", "region"}:
            raise SetupError(f"The bucket URL takes only endpoint and region, not {min(unknown)}.")
        endpoint = options.get("endpoint")
        if endpoint and (
            not endpoint.startswith(("http://", "https://")) or "@" in urlsplit(endpoint).netloc
        ):
            raise SetupError("The bucket's endpoint must start with http:// or https://, and hold no keys.")
        if root and ({"", ".", ".."} & set(root.split("/")) or min(root) < " "):
            raise SetupError("The bucket's prefix may hold no `//`, `.`, `..` or control character.")
        self._name, self._root = name, f"{root}/" if root else ""
        self._settings = AwsSettings(endpoint and endpoint.rstrip("/"), options.get("region"))
        self._kms_key, self._checksums = s3_options.read_kms_key(), checksums
        self._stores: dict[int, S3Store] = {}
        self._warned_of_uploads = False

    @cached_property
    def _location(self) -> Location:
        return self._settings.locate(self._name, self._root)

    def _store(self, upload_bytes: int = 0) -> S3Store:
        """obstore's wait for an answer includes the sending, so a large upload gets a longer one."""
        steps = upload_bytes // _SIZE_STEP_BYTES
        if steps not in self._stores:
            endpoint, region = self._location
            s3_options.check_proxy(endpoint)
            # obstore takes from the environment whatever it is not given here.
            config: Any = {
                "endpoint": endpoint,
                "aws_endpoint_url_s3": endpoint,
                "region": region,
                "virtual_hosted_style_request": False,
                "skip_signature": False,
                "conditional_put": "etag",
                **s3_options.obstore_encryption(self._kms_key),
                **({"checksum_algorithm": "SHA256"} if self._checksums else {}),
            }
            options: Any = {
                "allow_http": endpoint.startswith("http://"),
                "read_timeout": timedelta(seconds=bucket.upload_seconds(steps * _SIZE_STEP_BYTES)),
                # This one covers a whole body, and cannot be turned off.
                "timeout": timedelta(days=7),
            }
            if self._settings.ca_bundle:
                options["root_certificate"] = self._settings.ca_bundle.read_bytes()
            self._stores[steps] = S3Store(
                self._name,
                prefix=self._root.rstrip("/") or None,
                config=config,
                client_options=options,
                retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=5)},
                credential_provider=ObstoreCredentials(self._settings),
            )
        return self._stores[steps]

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except AlreadyExistsError:
            raise FileExistsError("the object exists") from None
        except BaseError as error:
            raise _failure(error) from None

    def replica_url(self, prefix: str) -> str:
        encryption = s3_options.litestream_encryption(self._kms_key)
        query = urlencode({**self._location._asdict(), "part-size": PART_BYTES, **encryption})
        return f"s3://{self._name}/{quote(self._root)}{prefix}?{query}"

    def replica_folder(self, prefix: str) -> str:
        return f"{prefix}0000/"

    def litestream_env(self) -> dict[str, str]:
        return self._litestream_env

    @cached_property
    def _litestream_env(self) -> dict[str, str]:
        self._store()
        # Litestream cannot start a client if it is given AWS_CA_BUNDLE, but Go itself reads this one.
        trust = {"SSL_CERT_FILE": str(self._settings.ca_bundle)} if self._settings.ca_bundle else {}
        return lend_to_litestream(self._settings) | trust

    def put(self, path: str, source: IO[bytes], *, only_new: bool = False) -> None:
        size_bytes = source.seek(0, os.SEEK_END)
        source.seek(0)
        with self._errors():
            mode: Any = "create" if only_new else "overwrite"
            self._store(size_bytes).put(path, source, mode=mode, use_multipart=False)

    def settle(self, prefix: str) -> None:
        """S3 has no directories."""

    def read(self, path: str) -> Iterator[bytes]:
        with self._errors():
            yield from map(bytes, self._store().get(path).stream(min_chunk_size=2**20))

    def exists(self, path: str) -> bool:
        with self._errors(), suppress(FileNotFoundError):
            self._store().head(path)
            return True
        return False

    def objects(self, prefix: str, after: str = "") -> list[str]:
        with self._errors():
            pages = self._store().list(prefix, offset=after or None)
            return sorted(item["path"] for page in pages for item in page)

    def prefixes(self, prefix: str) -> list[str]:
        with self._errors():
            found = self._store().list_with_delimiter(prefix)["common_prefixes"]
            return sorted(f"{path}/" for path in found)

    def delete(self, path: str) -> None:
        paths = self.objects(path) if path.endswith("/") else [path]
        with self._errors(), suppress(FileNotFoundError):
            if paths:
                self._store().delete(paths)

    def abort_uploads(self, prefix: str, abandoned: Callable[[str], bool]) -> None:
        try:
            with closing(self._settings.client(self._location.region)) as client:
                pages = client.get_paginator("list_multipart_uploads").paginate(
                    Bucket=self._name, Prefix=self._root + prefix
                )
                for upload in [upload for page in pages for upload in page.get("Uploads", [])]:
                    if abandoned(upload["Key"].removeprefix(self._root)):
                        with suppress(client.exceptions.NoSuchUpload):
                            client.abort_multipart_upload(
                                Bucket=self._name, Key=upload["Key"], UploadId=upload["UploadId"]
                            )
        except Exception as error:
            if not is_refusal(error):
                raise BucketError(f"the bucket failed: {error}") from None
            # Only a file of `PART_BYTES` is uploaded in parts, so this must not hold up erasure.
            if not self._warned_of_uploads:
                log.warning("unfinished uploads cannot be listed or erased", extra={"cause": str(error)})
            self._warned_of_uploads = True
