"""Create and migrate the workspace's MLflow database, and check the schema of any other."""

import os
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from unmask.errors import UnmaskError


def prepare_database(database: Path) -> None:
    """Create the SQLite file `database`, or migrate it and keep a backup beside it.

    MLflow changes a schema in many steps and cannot recover from an interruption, so this works
    on a copy.
    """
    from mlflow import db

    revision = _get_outdated_revision(f"sqlite:///{database}") if database.exists() else None
    if database.exists() and revision is None:
        return
    staging_root = database.parent / "drafts"
    staging_root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=staging_root) as directory:
        temp_database = Path(directory, database.name)
        if revision:
            _copy_database(database, temp_database)
            temp_database.replace(_find_backup_path(database, revision))
            _copy_database(database, temp_database)
        with _defer_sync(temp_database):
            db.commands.main(["upgrade", f"sqlite:///{temp_database}"], standalone_mode=False)
        temp_database.replace(database)


def check_schema(uri: str) -> None:
    """Refuse an outdated database, which MLflow would migrate in place while others use it."""
    if revision := _get_outdated_revision(uri):
        raise UnmaskError(
            f"the database has schema {revision} of an older MLflow; back it up, then run "
            "'mlflow db upgrade' with its URI"
        )


def _get_outdated_revision(uri: str) -> str | None:
    """Return None for a current or empty database. Raise for that of a newer MLflow."""
    from alembic.script import ScriptDirectory
    from mlflow.store.db import utils

    engine = utils.create_sqlalchemy_engine_with_retry(uri)
    try:
        revision: str | None = utils._get_schema_version(engine)
    finally:
        engine.dispose()
    scripts = ScriptDirectory.from_config(utils._get_alembic_config(""))
    if revision in (None, scripts.get_current_head()):
        return None
    if all(script.revision != revision for script in scripts.walk_revisions()):
        raise UnmaskError(
            f"the database has schema {revision} of a newer MLflow; pip install --upgrade mlflow"
        )
    return revision


@contextmanager
def _defer_sync(database: Path) -> Iterator[None]:
    """Replace the migrations' more than 1,000 calls of fsync by one at the end."""
    from sqlalchemy import Engine, event

    def disable_sync(connection: sqlite3.Connection, _: object) -> None:
        connection.execute("PRAGMA synchronous = OFF")

    event.listen(Engine, "connect", disable_sync)
    try:
        yield
    finally:
        event.remove(Engine, "connect", disable_sync)
    with database.open("r+b") as file:
        os.fsync(file)


def _copy_database(source: Path, target: Path) -> None:
    with closing(sqlite3.connect(source)) as reader, closing(sqlite3.connect(target)) as writer:
        reader.backup(writer)


def _find_backup_path(database: Path, revision: str) -> Path:
    index = 1
    while (path := database.with_name(f"{database.name}.{revision}.{index}.backup")).exists():
        index += 1
    return path
