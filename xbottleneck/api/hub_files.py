"""Fetching a saved model's files from the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub

from xbottleneck.base.errors import StorageError, XBottleneckError, first_line

PREFIX = "hf-hub:"


def download(address: str, names: list[str]) -> Path:
    """The cached folder with these files of ``hf-hub:owner/name``, or of ``...name@revision``."""
    repo_id, _, revision = address.removeprefix(PREFIX).partition("@")
    with hub_errors(f"download {address}"):
        return Path(
            huggingface_hub.snapshot_download(
                repo_id, revision=revision or None, allow_patterns=names
            )
        )


@contextmanager
def hub_errors(action: str) -> Iterator[None]:
    try:
        yield
    except (XBottleneckError, Warning):
        raise
    except Exception as error:  # its errors, and its HTTP client's, share no base class
        raise StorageError(
            f"Could not {action}: {first_line(error)}. Check the name, the network and your token."
        ) from error
