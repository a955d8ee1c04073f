"""The requests that are made of a bucket. Each is retried through slow responses, errors and outages."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, NamedTuple

from stagerun.storage.bucket import connection
from stagerun.storage.retries import Changed, Unexplained, retried

PART_BYTES = 2**23
PARALLEL_REQUESTS = 8
_QUICK_BYTES = 2**19
# S3 allows 10,000 parts, and deletes 1,000 keys at once.
_MOST_PARTS, _KEYS_AT_ONCE = 9000, 1000


class Stat(NamedTuple):
    """The first two are named as in `os.stat`."""

    st_size: int
    st_mtime: float
    etag: str
    version: str | None = None
    """Google's conditions go by this, and not by the ETag."""


def bucket_named(scheme: str, name: str) -> "Bucket":
    return _bucket(scheme, name, connection.settings())


@functools.cache
def _bucket(scheme: str, name: str, _settings: object) -> "Bucket":
    return Bucket(scheme, name)


class Bucket:
    def __init__(self, scheme: str, name: str) -> None:
        self._name, self._url = name, f"{scheme}://{name}/"
        self._quick, self._bulk, self._parts, new_store, self._s3_client = connection.connect(scheme, name)
        # obstore's delete takes no condition, so that goes into the headers of a store of its own.
        self._store_with = functools.lru_cache(1)(lambda name, value: new_store(10, 0, {name: value}))

    def stat(self, key: str) -> Stat | None:
        try:
            return _stat(retried(lambda: self._quick.head(key), "read", self._url + key)) if key else None
        except FileNotFoundError:
            return None
        except Unexplained:
            # The response to a GET says why, as that the credentials have expired.
            with contextlib.suppress(FileNotFoundError):
                retried(lambda: self._quick.get(key), "read", self._url + key)
            raise

    def read(self, key: str, patience: float | None = None) -> tuple[bytes, Stat]:
        def request() -> tuple[bytes, Stat]:
            response = self._quick.get(key)
            if (stat := _stat(response.meta)).st_size > _QUICK_BYTES:
                response = self._bulk.get(key)
                stat = _stat(response.meta)
            return bytes(response.bytes()), stat

        return retried(request, "read", self._url + key, patience)

    def read_range(self, key: str, start: int, stop: int, etag: str | None) -> memoryview:
        """Raises Changed if the object no longer has this ETag."""
        options: dict[str, Any] = {"range": (start, stop)} | ({"if_match": etag} if etag else {})
        store = self._store_for(stop - start)
        return memoryview(retried(lambda: store.get(key, options=options).bytes(), "read", self._url + key))

    def files(self, folder: str) -> dict[str, Stat]:
        """All below it, by their names from there."""
        stream = functools.partial(self._bulk.list, folder or None, chunk_size=_KEYS_AT_ONCE)
        found = _named(retried(lambda: stream().collect(), "list", self._url + folder), folder)
        # A web console marks a folder with an empty object.
        parents = {name.rpartition("/")[0] for name in found}
        return {name: stat for name, stat in found.items() if stat.st_size or name not in parents}

    def has_files(self, folder: str) -> bool:
        first: Any = retried(
            lambda: next(self._quick.list(folder or None, chunk_size=2), []), "list", self._url + folder
        )
        return bool(_named(first, folder))

    def children(self, folder: str) -> tuple[dict[str, Stat], list[str]]:
        """The files right inside it, and the names of the folders."""
        found = retried(lambda: self._quick.list_with_delimiter(folder or None), "list", self._url + folder)
        return _named(found["objects"], folder), [it.rpartition("/")[2] for it in found["common_prefixes"]]

    def put(self, key: str, data: bytes) -> Stat:
        return _written(
            retried(lambda: self._put(key, data, "overwrite"), "write", self._url + key), len(data)
        )

    def put_if(self, key: str, data: bytes, current: Stat | None, patience: float | None = None) -> Stat:
        """Raises Changed unless the object is `current`. It may also if a try's response was lost."""
        mode: Any = "create"
        if current:
            mode = {"e_tag": current.etag} | ({"version": current.version} if current.version else {})
        tries = itertools.count()

        def request() -> Any:
            # A server may refuse a put before it has read it, which looks like a dropped connection.
            if next(tries) and self._etag(key) != (current and current.etag):
                raise Changed(self._url + key)
            return self._put(key, data, mode)

        return _written(retried(request, "write", self._url + key, patience), len(data))

    def put_in_parts(self, key: str, file: IO[bytes], size: int, before_the_end: Callable[[], None]) -> Stat:
        """`before_the_end` runs once the upload has begun and before it is completed, and may raise."""
        part = max(PART_BYTES, -(-size // _MOST_PARTS))

        def parts() -> Iterator[bytes]:
            file.seek(0)
            yield from iter(lambda: file.read(part), b"")
            # obstore is calling, and allows no request on the thread of another.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(before_the_end).result()

        def request() -> Any:
            return self._parts.put(key, parts(), chunk_size=part, max_concurrency=PARALLEL_REQUESTS)

        return _written(retried(request, "write", self._url + key), size)

    def copy(self, key: str, target: str) -> None:
        retried(lambda: self._bulk.copy(key, target), "copy", self._url + key)

    def delete(self, keys: Sequence[str], before_each_try: Callable[[], None] = lambda: None) -> None:
        def request(some: Sequence[str]) -> None:
            before_each_try()
            self._quick.delete(list(some))

        def is_deleted(some: Sequence[str]) -> bool:
            try:
                retried(functools.partial(request, some), "delete", self._url + some[0])
            except FileNotFoundError:
                return False
            return True

        for start in range(0, len(keys), _KEYS_AT_ONCE):
            some = keys[start : start + _KEYS_AT_ONCE]
            if not is_deleted(some):
                # Google, and some servers of S3's protocol, stop at the first that is gone.
                for key in some:
                    is_deleted([key])

    def delete_if(self, key: str, current: Stat) -> None:
        """Does nothing unless the object is `current`."""
        header = (
            ("If-Match", current.etag) if self._s3_client else ("x-goog-if-generation-match", current.version)
        )
        with contextlib.suppress(Changed, FileNotFoundError):
            retried(lambda: self._store_with(*header).delete(key), "delete", self._url + key)

    def abort_uploads(self, folder: str, before: Callable[[], None]) -> None:
        """Unfinished multipart uploads are paid for, and appear in no listing of files."""
        if not (client := self._s3_client):
            return
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            pages = client.get_paginator("list_multipart_uploads").paginate(
                Bucket=self._name, Prefix=f"{folder}/" if folder else ""
            )
            for upload in [upload for page in pages for upload in page.get("Uploads", ())]:
                before()
                with contextlib.suppress(client.exceptions.NoSuchUpload):
                    client.abort_multipart_upload(
                        Bucket=self._name, Key=upload["Key"], UploadId=upload["UploadId"]
                    )
        except (BotoCoreError, ClientError) as error:
            cause = error.response["Error"].get("Code") if isinstance(error, ClientError) else "no answer"
            print(
                f"Warning: unfinished multipart uploads in {self._url}{folder} were not cleared: {cause}.",
                file=sys.stderr,
                flush=True,
            )

    def _put(self, key: str, data: bytes, mode: Any) -> Any:
        return self._store_for(len(data)).put(key, data, mode=mode, use_multipart=False)

    def _etag(self, key: str) -> str | None:
        try:
            return self._quick.head(key)["e_tag"]
        except FileNotFoundError:
            return None

    def _store_for(self, size: int) -> Any:
        return self._quick if size <= _QUICK_BYTES else self._bulk


def _stat(meta: Any) -> Stat:
    return Stat(meta["size"], meta["last_modified"].timestamp(), meta["e_tag"], meta["version"])


def _written(response: Any, size: int) -> Stat:
    return Stat(size, 0, response["e_tag"], response["version"])


def _named(objects: Any, folder: str) -> dict[str, Stat]:
    prefix = f"{folder}/" if folder else ""
    return {it["path"].removeprefix(prefix): _stat(it) for it in objects if it["path"] != folder}
