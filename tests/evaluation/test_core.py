import io
import json
import random
import runpy
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from fixtures import OBJECTS, ROOT, SUBJECTS, TWO_RANKS, VERBS, needs_torchrun, run, series, settings_file, write_jsonl

from config import UserError
from evaluation import evaluate_model
from evaluation.core import load_core
from interop import load_model

PAIRS = [(subject, verb) for subject in SUBJECTS for verb in VERBS]
ROWS = {
    "choice": [{"query": f"{s} {v}", "choices": [*OBJECTS[:2], "the café"], "gold": len(s + v) % 3} for s, v in PAIRS],
    "schema": [{"context_options": [f"{s} {v}", f"{v} {s}"], "continuation": "the river", "gold": 0} for s, v in PAIRS],
    "greedy": [
        {"context": f"{s} {v} {o.split()[0]} ", "continuation": o.split()[1]}
        for (s, v), o in zip(PAIRS, OBJECTS * 5, strict=True)
    ],
}
SHOTS = {"choice": 2, "schema": 0, "greedy": 3}
CHANCES = {"choice": 1 / 4, "schema": 1 / 2, "greedy": 0}


@pytest.fixture
def bundle(tmp_path):
    folder = tmp_path / "eval_bundle"
    (folder / "eval_data").mkdir(parents=True)
    tasks = [{"label": name, "dataset_uri": f"{name}.jsonl", "num_fewshot": [SHOTS[name]]} for name in ROWS]
    tasks[0]["continuation_delimiter"] = "\nA: "
    (folder / "core.yaml").write_text(json.dumps({"icl_tasks": tasks}))
    lines = [f'{name},"a, b",{100 * chance}\n' for name, chance in CHANCES.items()]
    (folder / "eval_meta_data.csv").write_text("Eval Task,Description,Random baseline\n" + "".join(lines))
    for name, rows in ROWS.items():
        write_jsonl(folder / "eval_data" / f"{name}.jsonl", rows)
    return folder


def texts_of(name, row):
    if name == "choice":
        return [f"{row['query']}\nA: {choice}" for choice in row["choices"]]
    return [f"{context.strip()} {row['continuation']}" for context in row.get("context_options") or [row["context"]]]


@torch.no_grad()
def reference_predictions(model, tokenizer, name, limit):
    """CORE's method, spelled out: an option at a time, without a cache, in float64."""
    rows = list(ROWS[name])
    random.Random(1337).shuffle(rows)
    rows = rows[:limit]
    for index, row in enumerate(rows):
        examples = random.Random(1234 + index).sample(rows[:index] + rows[index + 1 :], SHOTS[name])
        before = "".join(texts_of(name, example)[example.get("gold", 0)] + "\n\n" for example in examples)
        options = [[tokenizer.bos_id, *tokenizer.encode(before + text)] for text in texts_of(name, row)]
        if name == "choice":
            start = next(n for n in range(999) if len({ids[n] for ids in options}) > 1)
            counts = [len(ids) - start for ids in options]
        else:
            counts = [len(tokenizer.encode(" " + row["continuation"]))] * len(options)
        losses = []
        for ids, count in zip(options, counts, strict=True):
            ids = torch.tensor(ids[-model.config.seq_len :])
            logits = model(ids[None, :-1])[0, -count:].double()
            losses.append(torch.nn.functional.cross_entropy(logits, ids[-count:]).item())
        is_greedy = torch.equal(logits.argmax(1), ids[-count:])
        yield is_greedy - 1 if name == "greedy" else losses.index(min(losses)), row.get("gold", 0)


@pytest.mark.parametrize(("limit", "seq_len"), [(None, 32), (12, 128)])
def test_core_follows_its_method(trained_run, bundle, limit, seq_len):
    overrides = [f"model.seq_len={seq_len}"]
    core = evaluate_model(str(trained_run), tasks=[f"core={bundle}"], limit=limit, overrides=overrides)["tasks"]["core"]
    model, tokenizer = load_model(str(trained_run))
    model.config = model.config.model_copy(update={"seq_len": seq_len})
    centered = []
    for name, chance in CHANCES.items():
        predictions, answers = zip(*reference_predictions(model, tokenizer, name, limit), strict=True)
        assert core["tasks"][name]["predictions"] == list(predictions)
        accuracy = sum(map(int.__eq__, predictions, answers)) / len(answers)
        centered.append((accuracy - chance) / (1 - chance))
    assert len(set(core["tasks"]["greedy"]["predictions"])) == 2
    assert core["score"] == pytest.approx(sum(centered) / 3)


def test_the_command_says_that_tasks_are_missing(trained_run, bundle, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["", str(trained_run), "--task", f"core={bundle}", "--limit", "2"])
    runpy.run_path(str(ROOT / "evaluate.py"))["main"]()
    assert "6 items of 3 of the 22 tasks" in capsys.readouterr().out


def test_a_folder_in_another_layout_is_refused(bundle):
    with pytest.raises(UserError, match="not in the layout .*core.yaml"):
        load_core(str(bundle / "eval_data"), None)
    (bundle / "core.yaml").write_text("icl_tasks: !!python/object/apply:os.getcwd []")
    with pytest.raises(UserError, match="not in the layout .*constructor"):
        load_core(str(bundle), None)


def test_the_bundle_is_fetched_once_and_whole_and_stays_in_its_folder(bundle, tmp_path, monkeypatch):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for file in bundle.rglob("*.*"):
            archive.write(file, file.relative_to(tmp_path))
        for name in ("../../../escaped", "eval_bundle/../../../escaped", str(tmp_path / "escaped")):
            archive.writestr(name, "")
    answers = [(503, b""), (200, buffer.getvalue()[:500]), (200, buffer.getvalue())]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = answers.pop(0)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr("evaluation.core.BUNDLE_URL", f"http://127.0.0.1:{server.server_port}/eval_bundle.zip")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for _ in range(2):
            with pytest.raises(UserError, match="Cannot get .* core=FOLDER"):
                load_core("", None)
        assert load_core("", None) == load_core("", None) == load_core(str(bundle), None)
        server.shutdown()
    assert [path.relative_to(tmp_path).parts[:3] for path in tmp_path.rglob("escaped")] == [
        ("cache", "firstlight", "eval_bundle")
    ]


@needs_torchrun
def test_sharded_ranks_share_uneven_work_and_score_as_one_process_does(configure, bundle, tmp_path):
    questions = [{"question": question, "answer": "x"} for question in ("A heron", "My aunt paints the", "Nobody")]
    lone = write_jsonl(tmp_path / "lone.jsonl", ROWS["choice"][:1])  # so that one rank has nothing to do
    tasks = [f"core={bundle}", f"asked={write_jsonl(tmp_path / 'asked.jsonl', questions)}", f"lone={lone}"]
    config = configure(training__tasks=tasks, training__task_limit=7, runtime__strategy="fsdp", model__seq_len=64)
    _, errors = run(*TWO_RANKS, "train.py", "--config", settings_file(config))
    assert "21 items of 3 of the 22 tasks" in errors
    results = evaluate_model(config.run_dir, tasks=tasks, limit=7)["tasks"]
    expected = {f"core/{name}/accuracy": task["accuracy"] for name, task in results["core"]["tasks"].items()}
    expected |= {"core/score": results["core"]["score"], "asked/reply_tokens": results["asked"]["reply_tokens"]}
    expected["lone/accuracy"] = results["lone"]["accuracy"]
    assert {key: series(config, f"tasks/{key}")[-1][1] for key in expected} == pytest.approx(expected)
