"""The bucket that a URL names."""

from pathlib import Path
from urllib.parse import unquote, urlsplit

from cellq_core.errors import SetupError
from cellq_worker.storage.bucket import Bucket
from cellq_worker.storage.directory import DirectoryBucket


def is_missing_folder(url: str) -> bool:
    """Opening it would make it."""
    parts = urlsplit(url)
    return parts.scheme == "file" and not Path(unquote(parts.path)).is_dir()


def open_bucket(url: str, setting: str = "CELLQ_BUCKET_URL", *, checksums: bool = False) -> Bucket:
    """Sends no request. So a setting that only the store can refuse raises `SetupError` at the first call.

    With `checksums` each PUT has one, as S3 demands under Object Lock. Litestream sends none, so a cluster's
    bucket goes without: a worker's first PUT then finds out that the store would refuse its replicas.
    """
    parts = urlsplit(url)
    if parts.scheme == "file" and parts.netloc in ("", "localhost") and parts.path.startswith("/"):
        return DirectoryBucket(Path(unquote(parts.path)))
    if parts.scheme == "s3" and parts.netloc and "@" not in parts.netloc:
        # Its libraries are large, and a directory needs none of them.
        from cellq_worker.storage.s3 import S3Bucket

        return S3Bucket(parts.netloc, unquote(parts.path).strip("/"), parts.query, checksums)
    raise SetupError(f"Set {setting} to file:///an/absolute/path or s3://bucket/prefix.")
