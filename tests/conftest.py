import json
import os
import uuid
from dataclasses import dataclass
from pathlib import Path

import hypothesis
import pytest
import sqlalchemy as sa
import yaml

from expost.cli import main
from support import servers, tiny

hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=50, database=None
)
hypothesis.settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    # The slowest files go first, so that they overlap with the others.
    items.sort(key=lambda item: item.path.name not in ("test_real.py", "test_shift_study.py"))


@pytest.fixture(scope="session")
def session_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("session_directory")


@pytest.fixture(scope="session")
def causal_backbone(session_directory):
    return tiny.save_causal_model(session_directory / "causal")


@pytest.fixture(scope="session")
def encoder_backbone(session_directory):
    return tiny.save_encoder_model(session_directory / "encoder")


@pytest.fixture(scope="session")
def labelled_file(session_directory):
    return tiny.write_jsonl(session_directory / "labelled.jsonl", tiny.make_labelled_rows(150))


@pytest.fixture(scope="session")
def causal_scorer_directory(session_directory, causal_backbone, labelled_file):
    tiny.train(labelled_file, session_directory / "causal-scorer", causal_backbone)
    return session_directory / "causal-scorer"


@pytest.fixture(scope="session")
def encoder_scorer_directory(session_directory, encoder_backbone, labelled_file):
    tiny.train(labelled_file, session_directory / "encoder-scorer", encoder_backbone, epochs=8)
    return session_directory / "encoder-scorer"


@pytest.fixture(params=["causal_scorer_directory", "encoder_scorer_directory"])
def scorer_directory(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def public_data():
    if not (directory := os.environ.get("EXPOST_DATA")):
        pytest.skip("EXPOST_DATA is not set, so the public data sets are absent")
    return Path(directory)


@pytest.fixture(scope="session")
def postgres_server():
    if not (initdb_path := servers.find_initdb()):
        pytest.skip("PostgreSQL is not installed")
    with servers.run_postgres(initdb_path) as url:
        yield url


@pytest.fixture
def postgres_url(postgres_server):
    """The URL of an empty database."""
    name = f"test_{uuid.uuid4().hex}"
    engine = sa.create_engine(f"{postgres_server}/postgres", isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
        yield f"{postgres_server}/{name}"
        connection.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")
    engine.dispose()


@pytest.fixture(params=["sqlite", "postgres"])
def log_location(request, tmp_path):
    """A location for a new decision log, in each kind of database."""
    if request.param == "sqlite":
        return str(tmp_path / "log.db")
    return request.getfixturevalue("postgres_url")


@dataclass
class CliResult:
    """The exit code, stdout and stderr of a command."""

    code: int
    out: str
    err: str

    @property
    def rows(self):
        assert self.code == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def cli(capsys):
    """Return a function that runs an expost command in this process."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return CliResult(exit_info.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def study(tmp_path, cli):
    """Return a function that runs a study, and returns its results, or stderr if `code` is set."""

    def run(config, code=0):
        (tmp_path / "study.yaml").write_text(yaml.safe_dump(config))
        result = cli("study", tmp_path / "study.yaml", "--out", tmp_path / "out")
        assert result.code == code, result.err
        return result.err if code else json.loads((tmp_path / "out" / "results.json").read_text())

    return run
