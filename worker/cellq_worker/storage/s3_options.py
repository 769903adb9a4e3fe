"""The variables that change how an S3 request is made, and that obstore reads but Litestream does not.

obstore makes an option of any variable `AWS_<OPTION>`, and Litestream takes its own from the replica's URL.
Each variable here is either passed to both or refused, so that no part of a bucket is stored differently.
"""

import os
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from cellq_core.errors import SetupError

_KMS = "aws:kms"
_BY_THE_BUCKET = "set default encryption on the bucket itself"
_ADVICE = {
    "AWS_SSE_BUCKET_KEY_ENABLED": _BY_THE_BUCKET,
    "AWS_SSE_CUSTOMER_KEY_BASE64": _BY_THE_BUCKET,
    "AWS_CHECKSUM_ALGORITHM": "let cellq read back each upload, as it always does",
    "AWS_REQUEST_PAYER": "use a bucket whose owner pays",
    "AWS_S3_EXPRESS": "use a general purpose bucket",
    "AWS_UNSIGNED_PAYLOAD": "let cellq sign each upload",
}


def _refusal(name: str, advice: str) -> SetupError:
    return SetupError(f"{name} would apply to only some of cellq's requests: unset it, and {advice}.")


def read_kms_key() -> str | None:
    """The KMS key that is to encrypt every object. Raises `SetupError` for what cannot reach Litestream."""
    variables = {name.upper(): value for name, value in os.environ.items() if name.startswith("AWS_")}
    for name, advice in _ADVICE.items():
        if variables.get(name, "false").lower() != "false":
            raise _refusal(name, advice)
    key = variables.get("AWS_SSE_KMS_KEY_ID") or None
    # Litestream can ask for no other kind of encryption that the store manages.
    if variables.get("AWS_SERVER_SIDE_ENCRYPTION") not in (None, key and _KMS):
        raise _refusal("AWS_SERVER_SIDE_ENCRYPTION", f"{_BY_THE_BUCKET} or name a key in AWS_SSE_KMS_KEY_ID")
    return key


def obstore_encryption(kms_key: str | None) -> dict[str, str]:
    return {"server_side_encryption": _KMS, "sse_kms_key_id": kms_key} if kms_key else {}


def litestream_encryption(kms_key: str | None) -> dict[str, str]:
    return {"sse-kms-key-id": kms_key} if kms_key else {}


def check_proxy(endpoint: str) -> None:
    """Only obstore falls back on `ALL_PROXY`."""
    url, proxies = urlsplit(endpoint), getproxies()
    if "all" in proxies and url.scheme not in proxies and not proxy_bypass(url.netloc):
        raise _refusal("ALL_PROXY", f"name the proxy in {url.scheme.upper()}_PROXY")
