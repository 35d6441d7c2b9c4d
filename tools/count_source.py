"""Count the source, the part of it that a plain pretraining run loads, and the manual: python -m tools.count_source"""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[1]
NOT_SOURCE = ("benchmarks", "examples", "tests", "tools")


def source_files() -> list[Path]:
    """List the scripts, and the files of every package."""
    packages = [path.parent for path in ROOT.glob("*/__init__.py") if path.parent.name not in NOT_SOURCE]
    return [*ROOT.glob("*.py"), *(file for package in packages for file in package.rglob("*.py"))]


def loaded_files() -> list[Path]:
    """Train for two steps on a JSONL file, and list the source files that have been imported by then."""
    import train

    with TemporaryDirectory() as folder, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        corpus = Path(folder, "corpus.jsonl")
        corpus.write_text("".join(f'{{"text": "The square of {n} is {n * n}."}}\n' for n in range(2000)))
        settings = [f"run_dir={folder}/run", f"data.train={corpus}", "training.max_steps=2"]
        sys.argv = ["train.py", "--config=demo", *(f"--set={setting}" for setting in settings)]
        train.main()
    imported = {getattr(module, "__file__", None) for module in list(sys.modules.values())}
    return [file for file in source_files() if str(file) in imported]


def describe(files: list[Path]) -> str:
    """Give the lines, the bytes and the number of these files."""
    text = b"".join(file.read_bytes() for file in files)
    return f"{len(text.splitlines()):,} lines and {len(text) / 1000:.0f} kB in {len(files)} files"


if __name__ == "__main__":
    print(f"source: {describe(source_files())}")
    print(f"loaded by a plain run: {describe(loaded_files())}")
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    print(f"manual: {sum(len(page.read_text('utf-8').split()) for page in pages):,} words in {len(pages)} pages")
