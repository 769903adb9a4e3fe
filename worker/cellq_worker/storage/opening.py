"""The bucket that a URL names."""

from pathlib import Path
from urllib.parse import unquote, urlsplit

from cellq_core.errors import SetupError
from cellq_worker.storage.bucket import Bucket
from cellq_worker.storage.directory import DirectoryBucket


def open_bucket(url: str) -> Bucket:
    """Sends no request. So a setting that only the store can refuse raises `SetupError` at the first call."""
    parts = urlsplit(url)
    if parts.scheme == "file" and parts.netloc in ("", "localhost") and parts.path.startswith("/"):
        return DirectoryBucket(Path(unquote(parts.path)))
    if parts.scheme == "s3" and parts.netloc and "@" not in parts.netloc:
        # Its libraries are large, and a directory needs none of them.
        from cellq_worker.storage.s3 import S3Bucket

        return S3Bucket(parts.netloc, unquote(parts.path).strip("/"), parts.query)
    raise SetupError("Set CELLQ_BUCKET_URL to file:///an/absolute/path or s3://bucket/prefix.")
