"""Finds a bucket's endpoint and credentials.

obstore makes the requests. For S3, boto3 finds the credentials, as obstore's manual advises, since only it
reads profiles. It also lists unfinished multipart uploads, which obstore cannot.
"""

import contextlib
import importlib.util
import json
import logging
import os
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from stagerun.storage.retries import NoAccess

VARIABLE_PREFIXES = ("AWS_", "GOOGLE_")
# botocore renews a temporary key when it has 10 to 15 minutes left.
_CREDENTIALS_TTL = timedelta(minutes=9)
_GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


NewStore = Callable[..., Any]
"""Makes an obstore store, from a timeout in seconds, a number of retries, and perhaps headers."""


class Connection(NamedTuple):
    quick: Any
    """For small requests. If one hangs, it is better sent again, while a large one may only be slow."""
    bulk: Any
    parts: Any
    """For multipart uploads. It retries each part by itself, so that one fault does not cost the file."""
    new_store: NewStore
    s3_client: Any


def settings() -> tuple[tuple[str, str], ...]:
    """The variables that a connection depends on."""
    return tuple(sorted(item for item in os.environ.items() if item[0].startswith(VARIABLE_PREFIXES)))


def connect(scheme: str, bucket: str) -> Connection:
    if not all(map(importlib.util.find_spec, ("obstore", "boto3"))):
        raise NoAccess(
            f"{scheme}://{bucket} needs an extra. Install it with `pip install 'stagerun[buckets]'`."
        )
    from obstore.exceptions import BaseError

    try:
        new_store, s3_client = _to_s3(bucket) if scheme == "s3" else (_to_google(bucket), None)
        return Connection(new_store(10, 0), new_store(300, 2), new_store(300, 10), new_store, s3_client)
    except (BaseError, OSError):
        # The error's text may quote a key.
        named = (
            "AWS_CA_BUNDLE and the other AWS_ variables"
            if scheme == "s3"
            else "GOOGLE_APPLICATION_CREDENTIALS"
        )
        raise NoAccess(f"The settings for {scheme}://{bucket} cannot be used. Check {named}.") from None


def _to_s3(bucket: str) -> tuple[NewStore, Any]:
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError
    from obstore.auth.boto3 import Boto3CredentialProvider
    from obstore.store import S3Store

    # TorchX shows every library's INFO lines.
    logging.getLogger("botocore").setLevel(logging.WARNING)
    try:
        session = boto3.Session(region_name=os.environ.get("AWS_REGION"))
        client = session.client("s3", config=Config(connect_timeout=10, read_timeout=10))
        credentials = session.get_credentials()
        if credentials:
            credentials.get_frozen_credentials()
    except (BotoCoreError, ClientError, ValueError) as error:
        raise NoAccess(f"Cannot connect to s3://{bucket}: {str(error).rstrip('.')}.") from None
    if not credentials:
        raise NoAccess(
            f"There are no credentials for s3://{bucket}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            "or AWS_PROFILE."
        )
    provider, endpoint = Boto3CredentialProvider(session, ttl=_CREDENTIALS_TTL), client.meta.endpoint_url
    settings: dict[str, Any] = {}
    if (client.meta.config.s3 or {}).get("addressing_style") == "virtual":
        parsed = urlsplit(endpoint)
        endpoint = parsed._replace(netloc=f"{bucket}.{parsed.netloc}").geturl()
        settings["virtual_hosted_style_request"] = True
    settings |= {"endpoint": endpoint.rstrip("/"), "credential_provider": provider}

    def new_store(seconds: float, retries: int, headers: dict[str, str] | None = None) -> Any:
        # A bulk delete would ignore a condition in the headers.
        single: dict[str, Any] = {"disable_bulk_delete": True} if headers else {}
        return S3Store(bucket, **settings, **single, **_options(seconds, retries, headers))

    return new_store, client


def _to_google(bucket: str) -> NewStore:
    from obstore.store import GCSStore

    provider = _google_provider(bucket)
    return lambda *options: GCSStore(bucket, credential_provider=provider, **_options(*options))


def _google_provider(bucket: str) -> Any:
    """None where obstore can read the credentials itself. It cannot read those of a federated identity."""
    default = Path(os.path.expanduser("~/.config/gcloud/application_default_credentials.json"))
    file, kind = Path(os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or default), None
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        kind = json.loads(file.read_bytes())["type"]
    has_own_key = any(name.startswith("GOOGLE_SERVICE_ACCOUNT") for name in os.environ)
    if has_own_key or kind in (None, "service_account", "authorized_user"):
        return None
    import google.auth
    from obstore.auth.google import GoogleCredentialProvider

    try:
        provider = GoogleCredentialProvider(google.auth.default(scopes=_GOOGLE_SCOPES)[0])
        # obstore would report a failure as a bucket that does not answer.
        provider()
    except (google.auth.exceptions.GoogleAuthError, ValueError) as error:
        raise NoAccess(
            f"The {kind} credentials in {file} give no access to gs://{bucket} ({type(error).__name__}). "
            "Check them with `gcloud auth application-default print-access-token`."
        ) from None
    return provider


def _options(seconds: float, retries: int, headers: dict[str, str] | None = None) -> dict[str, Any]:
    import certifi

    # These add to the system's, which a slim image may lack.
    certificates = Path(os.environ.get("AWS_CA_BUNDLE") or certifi.where()).read_bytes()
    client = {"timeout": timedelta(seconds=seconds), "allow_http": True, "root_certificate": certificates}
    return {
        "client_options": client | {"default_headers": headers or {}},
        "retry_config": {"max_retries": retries},
    }
