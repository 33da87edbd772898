"""File access to a job store in a local directory or an S3 bucket."""

import logging
import re
import shutil
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any

from unmask.errors import UnmaskError
from unmask.jobs.privacy import disable_telemetry

# Seconds before each retry, on top of the S3 client's own retries of about six seconds.
# Uploads are retried for longer, since one may hold the result of days of training.
RETRY_DELAYS = (1.0, 2.0, 4.0)
UPLOAD_RETRY_DELAYS = (1.0, 2.0, 4.0, 8.0, 15.0, 30.0)
DOWNLOAD_CHUNK_BYTES = 2**24
ACCESS_MARKER = "unmask-access-check"
PERMISSIONS = "s3:GetObject, s3:PutObject, s3:DeleteObject, and s3:ListBucket to list or free it"
# pyarrow raises a plain OSError for all of these, with the code in its message.
ACCESS_DENIED = "ACCESS_DENIED"
_PERMANENT_ERROR = re.compile(
    f"{ACCESS_DENIED}|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH|NO_SUCH_BUCKET"
)


@dataclass(frozen=True)
class StorageBackend:
    location: str  # an absolute path, or a URI without credentials

    def read(self, name: str) -> bytes | None:
        def read_file(filesystem: Any, root: str) -> bytes | None:
            if (file := self._open_if_present(name)) is None:
                return None
            with file:
                return bytes(file.read())

        return self._run(read_file, RETRY_DELAYS)

    def exists(self, name: str) -> bool:
        def check_file(filesystem: Any, root: str) -> bool:
            if (file := self._open_if_present(name)) is None:
                return False
            file.close()
            return True

        return self._run(check_file, RETRY_DELAYS)

    def download(self, name: str, target_path: Path) -> bool:
        def download_file(filesystem: Any, root: str) -> bool:
            if (file := self._open_if_present(name)) is None:
                return False
            with file, target_path.open("wb") as target:
                shutil.copyfileobj(file, target, DOWNLOAD_CHUNK_BYTES)
            return True

        return self._run(download_file, RETRY_DELAYS)

    def upload(self, path: Path, name: str) -> None:
        """Upload atomically: by renaming a temporary file, or in S3 by a single object write."""
        self._run(partial(_upload_file, path, name), UPLOAD_RETRY_DELAYS)

    def try_upload(self, path: Path, name: str) -> bool:
        """Upload a nonessential file, without retries. Return whether it succeeded."""
        return self._try_once(partial(_upload_file, path, name))

    def remove(self, name: str) -> None:
        self._run(partial(_remove_entry, name), RETRY_DELAYS)

    def try_remove(self, name: str) -> bool:
        """Remove a file, without retries. Return whether it succeeded."""
        return self._try_once(partial(_remove_entry, name))

    def list_entry_sizes(self, directory: str) -> dict[str, int]:
        """Return the total size in bytes of each entry of `directory`."""
        from pyarrow import fs

        def list_sizes(filesystem: Any, root: str) -> dict[str, int]:
            sizes: dict[str, int] = {}
            selector = fs.FileSelector(f"{root}/{directory}", allow_not_found=True, recursive=True)
            for info in filesystem.get_file_info(selector):
                entry = PurePosixPath(info.path).relative_to(selector.base_dir).parts[0]
                sizes[entry] = sizes.get(entry, 0) + (info.size or 0)
            return sizes

        return self._run(list_sizes, RETRY_DELAYS)

    def _run[Result](
        self, operation: Callable[[Any, str], Result], retry_delays: Sequence[float]
    ) -> Result:
        """Call `operation` with the file system and the root, and retry transient S3 errors."""
        try:
            filesystem, root = self._filesystem_and_root
            for delay in retry_delays:
                try:
                    return operation(filesystem, root)
                except OSError as error:
                    if filesystem.type_name == "local" or _PERMANENT_ERROR.search(str(error)):
                        raise
                    time.sleep(delay)
            return operation(filesystem, root)
        except (OSError, ValueError) as error:
            hint = ""
            if ACCESS_DENIED in str(error):
                hint = f"; check the credentials and their permissions ({PERMISSIONS})"
            raise UnmaskError(
                f"cannot use the job store at {self.location}: {error}{hint}"
            ) from error

    def _try_once(self, operation: Callable[[Any, str], None]) -> bool:
        try:
            self._run(operation, ())
        except UnmaskError as error:
            logging.getLogger(__name__).warning("%s", error)
            return False
        return True

    def _open_if_present(self, name: str) -> Any:
        filesystem, root = self._filesystem_and_root
        try:
            return filesystem.open_input_file(f"{root}/{name}")
        except FileNotFoundError:
            return None
        except OSError as error:
            # Without s3:ListBucket, a missing key gives 403 too.
            if ACCESS_DENIED in str(error) and self._has_read_access:
                return None
            raise

    @cached_property
    def _has_read_access(self) -> bool:
        """Open an existing object, so that wrong credentials are not mistaken for a missing key."""
        filesystem, root = self._filesystem_and_root
        marker = f"{root}/{ACCESS_MARKER}"
        with suppress(OSError), filesystem.open_input_file(marker):
            return True
        filesystem.open_output_stream(marker).close()
        with filesystem.open_input_file(marker):
            return True

    @cached_property
    def _filesystem_and_root(self) -> tuple[Any, str]:
        disable_telemetry()
        from pyarrow import fs

        filesystem, root = fs.FileSystem.from_uri(self.location)
        return filesystem, root.rstrip("/")


def _upload_file(path: Path, name: str, filesystem: Any, root: str) -> None:
    from pyarrow import fs

    target = upload_path = f"{root}/{name}"
    if filesystem.type_name == "local":
        upload_path = f"{root}/drafts/{uuid.uuid4().hex}"
        for file_path in (target, upload_path):
            filesystem.create_dir(str(PurePosixPath(file_path).parent))
    try:
        fs.copy_files(str(path), upload_path, fs.LocalFileSystem(), filesystem)
        if upload_path != target:
            filesystem.move(upload_path, target)
    finally:
        if upload_path != target:
            Path(upload_path).unlink(missing_ok=True)


def _remove_entry(name: str, filesystem: Any, root: str) -> None:
    from pyarrow import fs

    info = filesystem.get_file_info(f"{root}/{name}")
    if info.type != fs.FileType.NotFound:
        (filesystem.delete_file if info.is_file else filesystem.delete_dir)(info.path)
