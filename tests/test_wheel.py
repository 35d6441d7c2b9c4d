"""The package as pip installs it: from a wheel, from a git URL, and in place."""

import json
import os
import shutil
import subprocess
import zipfile

import pytest
from fixtures import ROOT, run
from forked import run_forked

from config import GenerationConfig
from generation import generate
from interop import load_model

NOT_INSTALLED = (".", "benchmarks/", "docs/", "examples/", "notebooks/", "tests/", "tools/")
PIP_INSTALL = ("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile")

USERS_PROGRAM = """
import json, sys
sys.path.insert(1, sys.argv[2])
import config, data.mine, model
from firstlight import Callback, Chat, GenerationConfig, Trainer, build_gpt, generate, get_config, load_model

class Steps(Callback):
    seen = []
    def on_step(self, trainer, metrics):
        self.seen.append(metrics.step)

Trainer(get_config(json.loads(sys.argv[3])), callbacks=[Steps()]).fit()
gpt, tokenizer = load_model("run")
greedy = GenerationConfig(temperature=0, max_new_tokens=9)
assert type(gpt) is type(build_gpt(300, 32)) and isinstance(Chat(gpt, tokenizer, greedy).reply("Hello"), str)
assert sys.modules["firstlight"].__file__.startswith(sys.argv[2])
assert config.OWNER == model.OWNER == data.mine.OWNER == "user"
assert not {"training", "tokenizer", "checkpoint", "generation", "interop"} & set(sys.modules)
print(json.dumps([Steps.seen, generate(gpt, tokenizer, ["A heron"], greedy)]))
"""


def git(folder, *arguments):
    settings = ("-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    return subprocess.run(["git", *settings, *arguments], cwd=folder, check=True, capture_output=True, text=True).stdout


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


def installed_files(site):
    paths = (path for path in (site / "firstlight").rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(site / "firstlight").as_posix(): path.read_bytes() for path in paths}


def on_path(folder):
    return os.environ | {"PYTHONPATH": str(folder)}


@pytest.fixture(scope="module")
def fork(tmp_path_factory):
    """A repository with this checkout's files, a package of its own, and a corpus in data/."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs git to tell the project's files from a user's")
    folder = tmp_path_factory.mktemp("fork")
    names = git(ROOT, "ls-files").splitlines() + git(ROOT, "ls-files", "-o", "--exclude-standard", "*.py").splitlines()
    for name in (name for name in names if (ROOT / name).is_file() and not name.startswith("tests/formats/")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    lazy_import = 'def load():\n    "from model import é"; from config import get_config\n    return get_config\n'
    write_files(folder, {"extra/__init__.py": "", "extra/deep/__init__.py": lazy_import, "data/corpus.json": "{}"})
    git(folder, "init")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "Fork")
    return folder


@pytest.fixture(scope="module")
def site(fork, tmp_path_factory):
    """A folder into which the fork's wheel is installed. The optional packages cannot be imported from it."""
    folder = tmp_path_factory.mktemp("wheel")
    run("-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=fork)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name.split("/")[0] for name in archive.namelist() if "dist-info" not in name} == {"firstlight"}
    run(*PIP_INSTALL, "--target", folder / "site", wheel)
    optional = ("transformers", "gguf", "peft", "datasets", "wandb")
    write_files(folder / "site", {f"{name}.py": "raise ImportError('must not be needed')" for name in optional})
    return folder / "site"


@pytest.fixture
def project(tmp_path):
    """A user's folder, whose modules are named like ours."""
    write_files(
        tmp_path, dict.fromkeys(("config.py", "model.py", "data/__init__.py", "data/mine.py"), "OWNER = 'user'")
    )
    return tmp_path


def test_the_wheel_has_every_file_of_every_package_and_no_corpus(fork, site):
    tracked = [name for name in git(fork, "ls-files").splitlines() if not name.startswith(NOT_INSTALLED)]
    in_packages = {name for name in tracked if (fork / name.split("/")[0] / "__init__.py").exists()}
    wanted = {name.removeprefix("firstlight/") for name in in_packages} - {"data/corpus.json"}
    scripts = {f"{name}.py" for name in ("train", "evaluate", "generate", "export", "prepare", "sweep")}
    files = installed_files(site)
    assert files.keys() == wanted | scripts | {"openweb.config.json"} and "py.typed" in files
    assert '"from model import é"; from firstlight.config import' in files["extra/deep/__init__.py"].decode()


def test_a_git_url_installs_what_the_wheel_does(fork, site, tmp_path):
    run(*PIP_INSTALL, "--target", tmp_path, f"git+{fork.as_uri()}")
    assert installed_files(tmp_path) == installed_files(site)


def test_an_import_that_cannot_be_moved_stops_the_build(fork, tmp_path):
    shutil.copytree(fork, tmp_path / "fork", ignore=shutil.ignore_patterns(".git"))
    write_files(tmp_path / "fork", {"extra/plain.py": "\nimport data.stream\n"})
    _, errors = run("-m", "hatchling", "build", "-t", "wheel", cwd=tmp_path / "fork", status=1)
    assert "plain.py, line 2: write `from <package> import ...`" in errors


def test_the_library_works_beside_a_users_own_modules(site, project, base_settings):
    settings = json.dumps(base_settings | {"run_dir": "run"})
    output, _ = run_forked("-c", USERS_PROGRAM, site, settings, cwd=project)
    steps, texts = json.loads(output.splitlines()[-1])
    assert steps == list(range(1, 13))
    assert texts == generate(
        *load_model(project / "run"), ["A heron"], GenerationConfig(temperature=0, max_new_tokens=9)
    )


def test_the_command_needs_no_extras(site, project, base_settings):
    command = [shutil.which("firstlight", path=site / "bin"), "train", "--config", "demo"]
    for setting in ("training.max_steps=2", "generation.max_new_tokens=2", "runtime.cpu_precision=fp32"):
        command += ["--set", setting]
    command += ["--set", f"data.train={base_settings['data']['train']}"]
    subprocess.run(command, cwd=project, env=on_path(site), check=True)
    assert (project / "runs/demo/checkpoints/step-00000002/model.safetensors").exists()


def test_help_does_not_wait_for_torch(site, project):
    env = on_path(site) | {"PYTHONPROFILEIMPORTTIME": "1"}
    output, imports = run("-m", "firstlight", "train", "--help", cwd=project, env=env)
    assert "--stop-at" in output and "firstlight.config" in imports and "torch" not in imports


def test_the_library_is_the_checkouts_own_code():
    import firstlight
    from training import Trainer

    assert firstlight.Trainer is Trainer and firstlight.generate is generate
    assert (
        {"Callback", "get_config", "build_gpt", "load_model", "Chat"} <= set(firstlight.__all__) <= set(dir(firstlight))
    )
    with pytest.raises(ImportError):
        from firstlight import Trainor  # noqa: F401


def test_a_checkout_on_the_path_names_the_module_that_hides_it(project):
    _, errors = run("-c", "from firstlight import Trainer", cwd=project, env=on_path(ROOT), status=1)
    assert str(project) in errors and f"pip install {ROOT}" in errors
    assert "--stop-at" in run("-m", "firstlight", "train", "--help", cwd=project, env=on_path(ROOT))[0]
