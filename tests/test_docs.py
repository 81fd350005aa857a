"""The manual covers every key and command. Its examples parse, and those on the sample data run."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import click
import pyarrow.parquet as pq
import pytest
import yaml
from click.testing import CliRunner

from pipeline import Engine, Job
from pipeline.cli.main import main
from pipeline.cluster.start import connect
from pipeline.config.job_file import with_overrides

from .conftest import SMOL
from .tiny import generate, stock

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)


def blocks(language, pages=PAGES):
    return [block for page in pages for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


COMMANDS = [command for block in blocks("sh") for command in re.findall(r"(?:^|&& )redraft (.*)", block, re.MULTILINE)]
PYTHON = blocks("python", [ROOT / "docs" / "python.md"])


def parsed(line):
    words, command = shlex.split(line), main
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    return command.make_context("redraft", words).params


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_parses(line):
    job_file = parsed(line.partition(" > ")[0]).get("job_file") or ""
    assert not job_file.startswith("jobs/") or (ROOT / job_file).is_file()


@pytest.mark.parametrize("block", blocks("yaml"), ids=lambda block: block.split()[0])
def test_a_piece_of_a_job_is_valid(block, tmp_path, monkeypatch):
    monkeypatch.setenv("DATA", str(tmp_path))
    values = yaml.safe_load(block)
    if name := values.get("prompt", {}).get("user_file"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{text}")
    rest = {"input": {"paths": "in"}, "output": {"path": "out"}, "model": {"name": "a/b"}, "prompt": {"user": "{text}"}}
    job = with_overrides(rest, values)
    job["output"].setdefault("path", "out")
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    assert Job.load(tmp_path / "job.yaml").model_fields_set >= values.keys()


def test_every_job_key_is_documented():
    sections = {name: field.annotation for name, field in Job.model_fields.items()}
    keys = [f"{name}.{key}" for name, section in sections.items() for key in section.model_fields]
    assert [key for key in keys if f"`{key}`" not in MANUAL] == []


def test_every_command_and_option_is_documented():
    for name, command in [*main.commands.items(), *main.commands["cache"].commands.items()]:
        assert re.search(rf"`(redraft )?{name}\b", MANUAL), name
        for option in command.params:
            if isinstance(option, click.Option) and not option.hidden:
                assert re.search(rf"{option.opts[0]}(?![\w-])", MANUAL), (name, option.opts[0])


def test_every_link_leads_somewhere():
    for page in PAGES:
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", prose):
            target = page.parent / path if path else page
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            assert target.exists(), (page, path)
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", own.lower()).replace(" ", "-") for own in titles], (
                anchor
            )


@pytest.fixture
def clone(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "jobs", tmp_path / "jobs")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def cluster():
    with connect(None):
        yield


def run_commands_with(word):
    for line in dict.fromkeys(line for line in COMMANDS if word in line and "notes/" not in line):
        brief = ["--seconds=0.1", "--set=workers.count=1"] if line.startswith("preview") else []
        result = CliRunner().invoke(main, [*shlex.split(line), *brief])
        assert result.exit_code == 0, (line, result.stderr)


def changed_lines(patch):
    return re.findall(r"^[-+](?!--|\+\+).*", patch, re.MULTILINE)


def test_the_quick_start_gives_the_diff_in_the_readme(clone, cluster):
    run_commands_with("quickstart")
    [shown] = blocks("diff", [ROOT / "README.md"])
    assert changed_lines(Path("out/quickstart.patch").read_text()) == changed_lines(shown) != []
    subprocess.run(["git", "apply", Path("out/quickstart.patch").absolute()], cwd="jobs/data/guide", check=True)
    assert Path("out/quickstart.html").is_file()


def test_the_examples_on_the_sample_notices_run(clone, cluster, llama):
    run_commands_with("/notices")
    rows, prompt = pq.read_table("out/notices").to_pylist(), Job.load("jobs/notices.yaml").prompt.user
    assert len(rows) == 16
    for row in rows[::5]:
        tokens = generate(SMOL, prompt.format(**row), row["output_stats"]["output_tokens"])
        assert row["output"] == stock(SMOL)[1].decode(tokens, skip_special_tokens=True)
    assert Path("out/head").is_dir()

    Path("job.yaml").write_text(Path("jobs/notices.yaml").read_text().replace("data/", "jobs/data/").replace("../", ""))
    exec(PYTHON[0], names := {})
    assert names["summary"]["complete"]


def test_the_examples_of_the_engine_run(llama, capsys):
    _, *examples, _ = PYTHON
    exec("\n".join(["import redraft", *examples]).replace(SMOL, str(llama)), names := {})
    assert names["completion"].text
    assert [status == "empty_input" for status in names["products"]["status"]] == [False, True]
    assert f"This prints `{capsys.readouterr().out.splitlines()[-1]}`" in MANUAL


def test_the_example_for_ray_data_runs(cluster, llama):
    exec(PYTHON[-1].replace(SMOL, str(llama)), names := {"__name__": "__main__"})
    first, second = sorted(names["rows"], key=lambda row: row["id"])
    assert first["output"] == Engine(llama, "Proofread this:\n\n{text}").generate([first["text"]])[0].text != ""
    assert (second["output"], second["status"]) == (None, "empty_input")
