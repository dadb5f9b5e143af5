"""The one rule for what may be replaced: an earlier output of the same kind that nobody edited.

Each output is sealed with its kind and a checksum, so any edit shows.
"""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from xbottleneck.base import parallel
from xbottleneck.base.errors import StorageError
from xbottleneck.base.files import write_file

# The readers of these pass over a comment at the end. Any other's seal is a hidden file beside it.
_SEALED_WITHIN = frozenset({".html", ".htm", ".md", ".svg", ".png", ".jpg", ".jpeg"})


def refusal(target: object, reason: str) -> StorageError:
    return StorageError(
        f"{target} {reason}, so it is not replaced. Choose another place, or pass overwrite=True."
    )


class Output:
    """A file that is to be written. Make it before the work, since that is when it is refused.

    Args:
        kind: What it holds, such as ``"report"``.
        overwrite: Replace whatever is there.
    """

    def __init__(self, path: str | os.PathLike[str], kind: str, overwrite: bool = False) -> None:
        self.path, self.kind, self.overwrite = Path(path).expanduser(), kind, overwrite
        parallel.from_first(self._check)

    def _check(self) -> None:
        if os.path.isdir(self.path):  # noqa: PTH112 - unlike Path's, it never raises
            raise StorageError(f"{self.path} is a folder. Name a file for the {self.kind}.")
        has_content = os.path.exists(self.path) and self.path.stat().st_size  # noqa: PTH110
        if has_content and not self.overwrite and (reason := self.loss()):
            raise refusal(self.path, reason)

    def loss(self) -> str | None:
        """Why the file that is there must be kept, if it must."""
        if self.is_unedited():
            return None
        return f"is no {self.kind} that xbottleneck wrote, or has been edited since"

    def is_unedited(self) -> bool:
        with suppress(OSError):
            seal = b"" if self._seal_file is None else self._seal_file.read_bytes()
            content = self.path.read_bytes() + seal
            return content.endswith(self._seal(content[: -len(self._seal(b""))]))
        return False

    def _seal(self, content: bytes) -> bytes:
        checksum = hashlib.sha256(content).hexdigest()[:32]
        return f"\n<!-- xbottleneck {self.kind} {checksum} -->\n".encode()

    @property
    def _seal_file(self) -> Path | None:
        if self.path.suffix.lower() in _SEALED_WITHIN:
            return None
        return self.path.with_name(f".{self.path.name[:200]}.xbottleneck")

    def write(self, make: Callable[[], bytes]) -> Path:
        """Of several processes, only the first makes the content and writes it."""

        def write() -> None:
            content = make()
            self._check()  # a person may have edited it during the work
            seal, beside = self._seal(content), self._seal_file
            write_file(self.path, content if beside else content + seal)
            if beside:
                write_file(beside, seal)

        parallel.from_first(write)
        return self.path

    def write_text(self, text: str, encoding: str = "utf-8") -> Path:
        return self.write(lambda: text.encode(encoding, "backslashreplace"))
