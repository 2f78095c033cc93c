"""Fetching torchvision's weights into torch's own cache, which other programs share."""

import hashlib
import shutil
import tempfile
import threading
import urllib.request
from concurrent.futures import Future, wait
from http.client import HTTPResponse
from pathlib import Path

import torch

from saliency_cli.errors import SaliencyError, gist

PATIENCE_SECONDS = 8.0  # without a new byte


class NotDownloadable(SaliencyError):
    """Published weights are neither cached nor to be had."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause


def fetch(url: str) -> Path:
    """Only a whole and right file enters the cache. torch's own downloader would wait for ever."""
    path = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if path.is_file():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _connect(url) as response, tempfile.TemporaryDirectory(dir=path.parent) as folder:
            partial = Path(folder, path.name)
            with partial.open("wb") as file:
                shutil.copyfileobj(response, file)
            _verify(partial)
            partial.replace(path)
    except Exception as error:
        raise NotDownloadable(
            f"Cannot download {url} ({gist(error)}). Put that file in {path.parent}, "
            "or give --weights a checkpoint file or hf:ORG/NAME.",
            gist(error),
        ) from error
    return path


def _connect(url: str) -> HTTPResponse:
    """In a thread that we can leave: a socket's timeout covers no name lookup, and restarts per address."""
    outcome: Future[HTTPResponse] = Future()

    def connect() -> None:
        try:
            request = urllib.request.Request(url, headers={"User-Agent": "torch.hub"})
            outcome.set_result(urllib.request.urlopen(request, timeout=PATIENCE_SECONDS))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=connect, daemon=True).start()
    if not wait([outcome], PATIENCE_SECONDS).done:
        raise TimeoutError("timed out")
    return outcome.result()


def _verify(path: Path) -> None:
    """torchvision names each file after the start of its SHA-256."""
    named = torch.hub.HASH_REGEX.search(path.name)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if named and not digest.startswith(named[1]):
        raise ValueError(
            f"the {path.stat().st_size:,} bytes received have the wrong hash, "
            "so they were cut short or are a proxy's page"
        )
