"""The data path at scale, beside an older checkout: the first batch, memory, speed, mixing, and repeated work.

    python -m benchmarks.data_path CORPUS.jsonl --old CHECKOUT

Each figure comes from a process of its own, which runs this file with that checkout's packages.
"""

import argparse
import gzip
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from statistics import fmean, median
from typing import Any

SHAPE = (32, 1024)


def open_stream(path: str, tokenizer: Any, cache: Path, seed: int = 0, epochs: int | None = None) -> Any:
    """Start as a run does: find the files, hold out validation text, and take the fingerprint."""
    import data
    from config import get_config

    config = get_config({"data": {"train": path}})
    is_old = not hasattr(data, "RecordFormat")
    splits = data.open_splits(config.data if is_old else data.RecordFormat(config))  # type: ignore[arg-type]
    splits.state()
    options = {} if is_old else {"cache": sys.modules["data.shards"].Cache(cache, 1e10)}
    return closing(data.BatchStream(splits.train, tokenizer, SHAPE, seed, None, epochs, **options))


def peak_megabytes() -> float:
    """Return this process's peak memory, on Linux. `getrusage` would count its parent's too."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1000


def measure(kind: str, path: str, tokenizer_file: Path, cache: Path) -> dict[str, float]:
    """Take one kind of measurement, in this process."""
    import data  # noqa: F401  (so that the memory is beyond the imports)
    from tokenizer import adopt_tokenizer

    tokenizer: Any = adopt_tokenizer(tokenizer_file, {})
    memory = peak_megabytes()
    start = time.perf_counter()
    if kind == "start":
        with open_stream(path, tokenizer, cache) as stream:
            next(stream)
            seconds = time.perf_counter() - start
            for _ in islice(stream, 130):  # into the second shard
                pass
        return {"seconds": seconds, "megabytes": (peak_megabytes() - memory)}
    if kind == "topics":
        with open_stream(path, tokenizer, cache) as stream:
            texts = [tokenizer.decode(batch.tokens.flatten().tolist()) for batch, _ in islice(stream, 20)]
        return {"topics": fmean(len(set(re.findall(r"Topic#\d", text))) for text in texts)}
    lengths = []
    encode = tokenizer.encode_batch
    tokenizer.encode_batch = lambda texts: lengths.append(sum(map(len, texts))) or encode(texts)  # type: ignore[func-returns-value]
    with open_stream(path, tokenizer, cache, epochs=1) as stream:
        start = time.perf_counter()
        processor_start = time.process_time()
        tokens = max(cursors[0].tokens for _, cursors in stream)
        speeds = {"per second": time.perf_counter() - start, "per core-second": time.process_time() - processor_start}
    once = sum(lengths)
    if kind == "again":
        with open_stream(path, tokenizer, cache, seed=1, epochs=2) as stream:
            max(cursors[0].tokens for _, cursors in stream)
    return {name: tokens / seconds for name, seconds in speeds.items()} | {"again": sum(lengths) / once - 1}


def sorted_lines(words: list[str], size: int) -> list[bytes]:
    """Make about `size` bytes of JSON lines, sorted into ten topics. Each has 3,000 characters of random words."""
    rng = random.Random(0)
    count = size // 3000
    lines = []
    for number in range(count):
        paragraphs = (f"Topic#{10 * number // count} " + " ".join(rng.choices(words, k=105)) for _ in range(5))
        lines.append(json.dumps({"text": "\n".join(paragraphs)}, ensure_ascii=False).encode() + b"\n")
    return lines


def write(folder: Path, lines: list[bytes], files: int = 1, repeats: int = 1, ending: str = "jsonl") -> str:
    """Store the lines in one form."""
    folder.mkdir()
    for index in range(files):
        own = lines[len(lines) * index // files : len(lines) * (index + 1) // files]
        path = folder / f"{index:05}.{ending}"
        if ending == "parquet":
            import pyarrow.parquet

            pyarrow.parquet.write_table(pyarrow.table({"text": [json.loads(line)["text"] for line in own]}), path)
            continue
        content = gzip.compress(b"".join(own), 1) if ending.endswith("gz") else b"".join(own)
        with open(path, "wb") as file:
            file.writelines([content] * repeats)
    return str(folder)


def report(corpus: Path, checkouts: list[Path], size: int, rounds: int, folder: Path) -> Iterator[list[str]]:
    """Yield the rows of the table."""
    from config import TokenizerConfig
    from tokenizer import train_tokenizer

    text = " ".join(json.loads(line)["text"] for line in corpus.read_text("utf-8").splitlines())[:4_000_000]
    (folder / "tokenizer.json").write_text(train_tokenizer([text], TokenizerConfig()).definition, "utf-8")
    lines = sorted_lines(text.split(), size)

    def run(kind: str, path: str) -> list[dict[str, float]]:
        results = []
        for checkout in checkouts:
            command = [sys.executable, "-P", __file__, "--measure", kind, path, folder / "tokenizer.json"]
            environment = os.environ | {"PYTHONPATH": str(checkout)}
            output = subprocess.check_output([*command, tempfile.mkdtemp(dir=folder)], env=environment)  # type: ignore[list-item]
            results.append(json.loads(output))
        return results

    for name, form in (
        (f"{size // 10**6} MB in 1 file", {}),
        (f"{size // 10**6} MB in 10,000 files", {"files": 10_000}),
        (f"{size // 10**5:,} MB in 1 file", {"repeats": 10}),
        (f"{size // 10**5:,} MB in 10,000 files", {"files": 10_000, "repeats": 10}),
        (f"{size // 50_000:,} MB in 1 gzip file", {"repeats": 20, "ending": "jsonl.gz"}),
    ):
        results = run("start", write(folder / name, lines, **form))  # type: ignore[arg-type]
        yield [
            f"First batch, memory: {name}",
            *(f"{one['seconds']:.1f} s, {one['megabytes']:.0f} MB" for one in results),
        ]
    for files, ending in ((1, "jsonl"), (1, "parquet"), (1, "jsonl.gz"), (20, "jsonl.gz")):
        results = run("topics", write(folder / f"{files}.{ending}", lines, files, ending=ending))
        yield [f"Topics in a batch: {files} {ending}", *(f"{one['topics']:.1f}" for one in results)]
    path = write(folder / "speed", lines[::4])
    speeds = list(zip(*(run("speed", path) for _ in range(rounds)), strict=True))
    for unit in ("per second", "per core-second"):
        yield [f"Tokens {unit} from JSONL", *(f"{median(one[unit] for one in each) / 1e6:.2f}M" for each in speeds)]
    results = run("again", write(folder / "again", lines[::40]))
    yield ["Text tokenized again in two epochs of another seed", *(f"{one['again']:.0%}" for one in results)]


def main() -> None:
    """Read the command line, and print the table."""
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(sys.argv[2], sys.argv[3], Path(sys.argv[4]), Path(sys.argv[5]))))
        return
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="JSON lines with a field text, from which words are drawn")
    parser.add_argument("--old", type=Path, help="another checkout to measure")
    parser.add_argument("--megabytes", type=int, default=200, help="the size of the smaller corpora")
    parser.add_argument("--rounds", type=int, default=1, help="of the speed")
    arguments = parser.parse_args()
    checkouts = [Path(__file__).parents[1], *filter(None, [arguments.old])]
    print("| | This checkout |" + " The old one |" * bool(arguments.old) + "\n|---|" + "---|" * len(checkouts))
    with tempfile.TemporaryDirectory() as folder:
        for row in report(arguments.corpus, checkouts, arguments.megabytes * 10**6, arguments.rounds, Path(folder)):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
