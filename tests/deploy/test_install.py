"""Pane installed as a user installs it, away from the checkout."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.deploy.tools import BIN, ROOT, clean_environment, run

UV = Path(sys.executable).with_name("uv")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A repository of the working tree, so that uncommitted changes are tested too, and its wheel."""
    repository, wheels = tmp_path_factory.mktemp("repository"), tmp_path_factory.mktemp("wheels")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split(
        "\0"
    ):
        if (ROOT / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name)
    git = ["git", "-C", repository, "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        run(*git, *step)
    run(UV, "build", "--python", sys.executable, "--out-dir", wheels, repository)  # by way of the sdist
    [wheel] = wheels.glob("*.whl")
    return {"wheel": wheel, "git": f"git+{repository.as_uri()}"}


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("version", ["3.11", "3.13"])
def test_the_demo_and_the_page_work(sources, source, version, tmp_path):
    run(UV, "venv", "--python", BIN / f"python{version}", "venv", cwd=tmp_path)
    run(
        UV,
        "pip",
        "install",
        "--python",
        "venv",
        "-c",
        ROOT / "requirements/gateway.txt",
        sources[source],
        cwd=tmp_path,
    )
    command = [tmp_path / "venv/bin/pane", "demo", "--keep"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, env=clean_environment(), **pipes) as demo:
        try:
            report = ""
            while not (url := re.search(r"http://[\d.]+:\d+", report)):
                line = demo.stdout.readline()
                assert line, f"the demo ended early:\n{report}"
                report += line
            with httpx.Client(base_url=url[0], trust_env=False, follow_redirects=True) as http:
                compared = http.get("/sessions?search=demo-").json()
                assert [session["trace_count"] for session in compared] == [12] * 8
                served = files_of_the_page(http)
        finally:
            demo.terminate()
            demo.communicate(timeout=60)
    assert demo.returncode == 0
    assert {".js", ".css"} <= {Path(path).suffix for path in served}


def files_of_the_page(http):
    """Fetches /ui, each file that it names, and each module that those import."""
    page = http.get("/ui").raise_for_status()
    assert page.headers["content-type"].startswith("text/html")
    wanted = [
        page.url.join(name) for name in re.findall(r'(?:src|href)="(?!data:|#)([^"]+\.\w+)"', page.text)
    ]
    served = set()
    while wanted:
        url = wanted.pop()
        assert url.netloc == page.url.netloc, "the page needs another host"
        if url.path not in served:
            served.add(url.path)
            text = http.get(url).raise_for_status().text
            wanted += map(url.join, re.findall(r"""(?:from |import[ (])["']([^"']+\.js)["']""", text))
    return served
