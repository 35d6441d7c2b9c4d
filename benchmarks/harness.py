"""Our task scores beside lm-evaluation-harness's, item by item, on the same files.

The harness runs its own task definitions, with only the data swapped for the files.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.setting import table
from data import find_files
from evaluation import evaluate_model

DEFINITIONS = {
    "lambada": "lambada/lambada_openai.yaml",
    "hellaswag": "hellaswag/hellaswag.yaml",
    "piqa": "piqa/piqa.yaml",
    "arc_easy": "arc/arc_easy.yaml",
    "blimp": "blimp/anaphor_gender_agreement.yaml",
}


def write_task(name: str, path: str, limit: int, definitions: str, folder: Path) -> None:
    """Write a task for the harness that has its own definition, and our file as data."""
    records = [json.loads(line) for file in find_files(path) for line in file.read_bytes().splitlines()[:limit]]
    labels = Path(path.removesuffix(".jsonl") + "-labels.lst")
    for record, label in zip(records, labels.read_text().split() if labels.exists() else [], strict=False):
        record["label"] = int(label)
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    task: dict[str, Any] = {"include": f"{definitions}/{DEFINITIONS[name]}", "task": f"local_{name}", "tag": []}
    task |= {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": {"data_files": f"{folder}/{name}.jsonl"}}
    task |= {"training_split": None, "validation_split": None, "test_split": "train"}
    if "query" in records[0]:  # HellaSwag that is already cleaned
        task |= {"process_docs": None, "doc_to_target": "gold"}
    (folder / f"{name}.yaml").write_text(json.dumps(task))


def compare(name: str, ours: dict[str, Any], folder: Path) -> tuple[object, ...]:
    """One row of the table, from our results and the harness's logged samples."""
    (path,) = folder.rglob(f"samples_local_{name}_*.jsonl")
    samples = sorted(map(json.loads, path.read_bytes().splitlines()), key=lambda sample: sample["doc_id"])
    responses = [sample["filtered_resps"] for sample in samples]  # for each choice: likelihood, whether greedy
    answers = [
        np.argmax([float(each[0]) for each in row]) if len(row) > 1 else (str(row[0][1]) == "True") - 1
        for row in responses
    ]
    same = np.mean(np.array(answers) == ours["predictions"])
    theirs = [
        f"{np.mean([sample[key] for sample in samples]):.4f}" if key in samples[0] else ""
        for key in ("acc", "acc_norm")
    ]
    return (
        name,
        len(samples),
        f"{ours['accuracy']:.4f}",
        theirs[0],
        f"{ours['normalized_accuracy']:.4f}",
        theirs[1],
        f"{same:.1%}",
    )


def main() -> None:
    """Read the command line, and run."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="the interpreter of an environment that has lm_eval[hf]")
    parser.add_argument("--task", action="append", required=True, metavar="NAME=FILE")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--limit", type=int, default=300, help="items from each file")
    arguments = parser.parse_args()
    tasks = dict(task.split("=", 1) for task in arguments.task)
    ours = evaluate_model(arguments.model, tasks=arguments.task, limit=arguments.limit)["tasks"]
    with tempfile.TemporaryDirectory() as folder:  # also the working directory, away from our evaluate.py
        locate = [arguments.python, "-c", "import lm_eval.tasks as tasks; print(tasks.__path__[0])"]
        definitions = subprocess.check_output(locate, cwd=folder, text=True).strip()
        for name, path in tasks.items():
            write_task(name, path, arguments.limit, definitions, Path(folder))
        command = [arguments.python, "-m", "lm_eval", "--model", "hf", "--device", "cpu", "--batch_size", "8"]
        command += ["--model_args", f"pretrained={arguments.model},dtype=float32", "--include_path", folder]
        command += ["--tasks", ",".join(f"local_{name}" for name in tasks), "--log_samples", "--output_path", folder]
        subprocess.run(command, cwd=folder, check=True, stdout=2)
        rows = [compare(name, ours[name], Path(folder)) for name in tasks]
    print(table(("Task", "Items", "Accuracy", "lm-eval's", "Normalised", "lm-eval's", "Same answer"), rows))


if __name__ == "__main__":
    main()
