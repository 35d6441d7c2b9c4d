"""Hub data through the real `datasets` and `huggingface_hub`, against a local folder and a server on loopback."""

import io
import json
import random
import socket
import threading
import time
from types import SimpleNamespace

import datasets
import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpora import corpus_of, documents, documents_of, shard_documents, splits_of, take
from fixtures import prose, write_jsonl
from mock_hub import MockHub

from config import RuntimeConfig, UserError
from data import hub
from evaluation.tasks import load_tasks
from training import train_model

TEXTS = prose(90)
RANDOM = random.Random(0)
TOPICS = [f"{topic} " + "".join(RANDOM.choices("abcdefgh ", k=300)) for topic in range(10) for _ in range(60)]
NAME = "hf:owner/name"


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """Our waits and the libraries' own are noted, and move a clock, but take no time."""
    noted = []
    monkeypatch.setattr(hub, "sleep", noted.append)
    monkeypatch.setattr(hub, "monotonic", lambda: sum(noted))
    for module in ("huggingface_hub.utils._http", "datasets.utils.file_utils"):
        monkeypatch.setattr(f"{module}.time", SimpleNamespace(**vars(time) | {"sleep": noted.append}))
    return noted


@pytest.fixture
def local_set(tmp_path):
    (folder := tmp_path / "set").mkdir()
    for shard in range(3):
        write_jsonl(folder / f"train-{shard}.jsonl", TEXTS[30 * shard : 30 * shard + 30])
    write_jsonl(folder / "test.jsonl", ["held back"])
    return f"hf:{folder}"


@pytest.fixture
def server(monkeypatch):
    connect = socket.socket.connect

    def connect_to_loopback(self, address):
        assert address[0] == "127.0.0.1"
        return connect(self, address)

    with MockHub() as running:
        monkeypatch.setattr(socket.socket, "connect", connect_to_loopback)
        for module, name in ((huggingface_hub.constants, "ENDPOINT"), (datasets.config, "HF_ENDPOINT")):
            monkeypatch.setattr(module, name, running.url)
        template = running.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        api = huggingface_hub.HfApi(endpoint=running.url, token=False)
        monkeypatch.setattr(huggingface_hub, "dataset_info", api.dataset_info)
        monkeypatch.setattr(huggingface_hub, "auth_check", api.auth_check)
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield running
        running.shutdown()
    huggingface_hub.HfFileSystem.clear_instance_cache()


def as_parquet(rows_in_group=20, **columns):
    pq.write_table(pa.table(columns), buffer := io.BytesIO(), row_group_size=rows_in_group, write_statistics=False)
    return buffer.getvalue()


def in_shards(texts, shards, rows_in_group):
    count = len(texts) // shards
    return {f"train-{n:02d}.parquet": as_parquet(rows_in_group, text=texts[n * count :][:count]) for n in range(shards)}


def as_jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def test_splits_caps_and_epochs(local_set):
    assert documents_of(local_set) == TEXTS
    assert documents_of({"path": local_set, "split": "test"}) == ["held back"]
    assert documents_of({"path": local_set, "max_documents": 40}) == TEXTS[:40]
    assert sorted(shard_documents(corpus_of(local_set))) == sorted(TEXTS)
    with pytest.raises(UserError, match="nope"):
        documents_of({"path": local_set, "split": "nope"})


def test_a_stream_resumes_inside_a_file(local_set, tokenizer, monkeypatch):
    monkeypatch.setattr("data.corpus.SHARD_BYTES", 1000)
    straight = take([corpus_of(local_set)], tokenizer, 90)
    assert straight[40][2][0].place.shard > 4 and straight[-1][2][0].epochs >= 1
    assert take([corpus_of(local_set)], tokenizer, 49, cursors=straight[40][2]) == straight[41:]


def test_a_stream_needs_a_length_in_steps(local_set, configure):
    with pytest.raises(UserError, match="max_steps"):
        train_model(configure(data__train=local_set, training__num_epochs=1))
    assert train_model(configure(data__train=local_set, data__validation=None))["step"] == 12


def test_a_local_run_opens_no_connection(configure, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a network call"))
    assert train_model(configure(training__max_steps=2))["step"] == 2


def test_an_address_names_a_revision_a_folder_or_files(server):
    names = ("2024.en/train-0", "2024.en/train-1", "2024.en/test", "de/train")
    server.upload({f"{name}.parquet": as_parquet(text=[name]) for name in names})
    for branch in ("v2", "refs/convert/parquet"):
        server.upload({"de/train.parquet": as_parquet(text=[branch])}, branch)
    site = "https://huggingface.co/datasets/owner/name"
    for address, expected in {
        "hf://datasets/owner/name/2024.en/train-1.parquet": ["2024.en/train-1"],
        "hf://datasets/owner/name/2024.en": ["2024.en/train-0", "2024.en/train-1"],
        f"{site}/viewer/default/test": ["2024.en/test"],
        "hf://datasets/owner/name/*/test.parquet": ["2024.en/test"],
        "hf://datasets/owner/name@refs/convert/parquet/de/train.parquet": ["refs/convert/parquet"],
        "hf:owner/name@v2": ["v2"],
        f"{site}/tree/main/2024.en/": ["2024.en/train-0", "2024.en/train-1"],
        f"{site}/tree/refs%2Fconvert%2Fparquet/de": ["refs/convert/parquet"],
        f"{site}/resolve/main/de/train.parquet?download=true": ["de/train"],
    }.items():
        assert documents_of(address) == expected, address
    with pytest.raises(UserError, match="fr.parquet"):
        corpus_of("hf://datasets/owner/name/fr.parquet")


@pytest.mark.parametrize("headers", [{"RateLimit": '"api";r=0;t=280'}, {"Retry-After": "280"}])
def test_a_new_run_waits_out_a_used_up_quota_for_as_long_as_the_hub_says(server, waits, headers):
    server.upload(in_shards(TEXTS, 1, 20))
    server.faults, server.fault_headers = {"/api/": [429, 429]}, headers
    assert documents_of(NAME) == TEXTS and waits == [281, 281]
    server.faults = {"/api/": [429] * 999}
    with pytest.raises(UserError, match="quota is used up"):
        corpus_of(NAME)


def test_gated_absent_and_unreachable_sets_are_told_apart(server, monkeypatch, waits):
    server.upload({})
    for name, message in (("gated", "Accept its terms"), ("absent", "does not exist"), ("a@b", "no such revision")):
        with pytest.raises(UserError, match=message):
            corpus_of(f"https://huggingface.co/datasets/owner/{name}")
    assert not waits
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        api = huggingface_hub.HfApi(endpoint=f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setattr(huggingface_hub, "dataset_info", api.dataset_info)
        with pytest.raises(UserError, match="cannot be reached"):
            corpus_of(NAME)
    assert 0 < sum(waits) < 10


def test_one_document_fetches_one_row_group(server):
    server.upload(files := in_shards(TOPICS, 1, 20))
    (source,) = corpus_of(NAME).sources
    assert source.parts == 30
    server.sent = 0
    assert next(source.read(7))[1] == {"text": TOPICS[140]} and server.sent < len(files["train-00.parquet"]) / 20
    assert documents_of({"path": NAME, "max_documents": 50}) == TOPICS[:50]


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_a_fault_loses_nothing_and_one_that_lasts_is_given_up_in_time(server, waits, kind):
    streamed = {f"train-{n:02d}.jsonl": as_jsonl(TEXTS[30 * n :][:30]) for n in range(3)}
    server.upload(in_shards(TEXTS, 3, 20) if kind == "parquet" else streamed)
    corpus = corpus_of({"path": NAME, "max_documents": 90})
    for status in (0, 403, 408, 429, 503):
        # More than the Hub's own client retries, which it does not at 403.
        server.faults = {"train-01": [status] * (3 if status == 403 else 8)}
        assert list(corpus.documents()) == TEXTS and not server.faults["train-01"]
        server.faults = {"train-01": [status] * 9999}
        waits.clear()
        with pytest.raises(UserError, match="Cannot read hf:owner/name(, train-01.parquet)?: the Hub cannot be"):
            list(corpus.documents())
        assert 120 <= sum(waits) < RuntimeConfig().rank_timeout_seconds - 60  # which leaves time for the requests


def test_a_damaged_shard_is_not_retried(server, waits):
    content = as_parquet(text=TEXTS)
    server.upload({"train.parquet": content[:4] + bytes(200) + content[204:]})
    with pytest.raises(UserError, match="Cannot read hf:owner/name, train.parquet"):
        documents_of(NAME)
    assert not waits


@pytest.mark.parametrize("is_resumed", [False, True])
def test_the_calls_at_a_start_are_retried_and_few(server, is_resumed):
    def start(stored=()):
        huggingface_hub.HfFileSystem.clear_instance_cache()  # as in a new process
        server.api_calls = 0
        return splits_of(NAME, {"path": NAME, "split": "test"}, stored).state()

    files = {f"data/{name}": content for name, content in in_shards(TEXTS, 3, 20).items()}
    server.upload(files | {"data/test-00.parquet": as_parquet(text=["x"])})
    stored = start()
    assert start(stored * is_resumed) == stored
    assert server.api_calls <= 6 - is_resumed
    server.faults = {"/api/": [503, 429, 408], "/tree/": [500] * 2, "train-01": [403]}
    assert start(stored * is_resumed) == stored and not any(server.faults.values())


def test_blimp_takes_a_few_api_calls_however_many_subsets_it_has(server):
    names = [f"subset_{n}" for n in range(8)]
    files = {f"{name}/train.parquet": as_parquet(sentence_good=[name] * 2, sentence_bad=["b"] * 2) for name in names}
    card = {"configs": [{"config_name": name, "data_files": f"{name}/train*"} for name in names]}
    server.upload(files | {"README.md": f"---\n{json.dumps(card)}\n---\n".encode()})
    assert [item.choices[0] for item in load_tasks(["blimp"], 1)["blimp"]] == names
    assert server.api_calls <= 3


@pytest.mark.parametrize("files", [1, 10])
def test_a_run_is_mixed_and_resumes_at_its_commit(server, tokenizer, scaled_down, files):
    server.upload(in_shards(TOPICS, files, 6))
    splits = splits_of(NAME)
    straight = take(splits.train, tokenizer, 12, (32, 32))
    for texts in (splits.samples[splits.train[0]], splits.tokenizer_sample(30_000)):
        assert len({text[0] for text in texts} & set("0123456789")) >= 9
    assert splits.train[0].sections > 1 and list(splits.state()[0]["commits"].values()) == list(server.commits)

    server.upload(in_shards(TOPICS[::-1], 2, 50))
    resumed = splits_of(NAME, stored=splits.state())
    assert resumed.state() == splits.state() and documents(resumed.validation) == documents(splits.validation)
    assert take(resumed.train, tokenizer, 4, (32, 32), cursors=straight[7][2]) == straight[8:]
    assert documents_of(NAME) == TOPICS[::-1]
