import errno
import fcntl
import json
import os
import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import datasets
import pyarrow
import pytest
import torch
from transformers import AutoTokenizer

from autopar.data.batches import shuffled
from autopar.errors import AutoparError, InputError
from autopar.training.loop import train
from tests.helpers import job, tiny
from tests.helpers.rows import batches_of, saved_tokenizer, written

ROWS = [{"input_ids": [row] * (2 + row % 5)} for row in range(10)]
CHAT = [
    {"role": role, "content": content}
    for role, content in [("user", "yes"), ("assistant", "yes"), ("user", "é?"), ("assistant", "why|né")]
]
TURNS = "{% for m in messages %}<s>{{ m.role }}\n{{ BODY }}</s>{% endfor %}"


def firsts(batches, steps):
    return [token for step in steps for token in batches.at(step, 0, 1)["input_ids"][:, 0].tolist()]


def test_unshuffled_steps_take_the_rows_in_turn_and_pad_them(tmp_path):
    rows = [
        {"input_ids": [0, 5, 6, 9], "labels": [-100, 5, 6.0, 9], "attention_mask": [1, 1, 1, 0]},
        *ROWS[1:],
    ]
    batches = batches_of(path=written(tmp_path / "rows", rows))
    assert (len(batches), firsts(batches, range(3))) == (3, [*range(10), 0, 1])
    assert batches.at(0, 0, 1)["labels"][0].tolist() == [-100, 5, 6] + [-100] * 5
    assert batches.at(0, 0, 1)["attention_mask"].sum(1).tolist() == [3, 3, 4, 5]


@pytest.mark.parametrize("data", [{}, {"shuffle": True}, {"shuffle": True, "packing": True}])
def test_no_plan_changes_the_order(tmp_path, data):
    batches = batches_of(
        **data | ({"path": written(tmp_path / "rows", ROWS)} if data else {"synthetic": True})
    )
    wholes = [batches.at(step, 0, 1) for step in range(4)]
    copy = pickle.loads(pickle.dumps(batches))
    for step in (3, 0):
        for key, whole in wholes[step].items():
            assert torch.equal(torch.cat([copy.at(step, rank, 4)[key] for rank in range(4)]), whole)


def test_each_pass_sees_every_row_once_in_a_new_order(tmp_path):
    order = firsts(batches_of(path=written(tmp_path / "rows", ROWS), shuffle=True), range(5))
    assert sorted(order[:10]) == sorted(order[10:]) == list(range(10))
    assert order[:10] not in (order[10:], list(range(10)))
    for count in (1, 2, 64, 257):
        assert sorted(shuffled(place, count, 1, 0) for place in range(count)) == list(range(count))
    leaders = Counter(shuffled(0, 5, seed, 0) for seed in range(500))
    assert min(leaders[place] for place in range(5)) > 70


def test_validation_sees_each_row_once_in_order(tmp_path):
    batches = batches_of(validation_path=written(tmp_path / "rows", ROWS), shuffle=True, validation=True)
    assert firsts(batches, range(2)) == list(range(8))
    assert (batches.at(2, 0, 1)["labels"] != -100).sum(1).tolist() == [5, 6, 0, 0]


def test_packing_keeps_every_document_whole(tmp_path):
    batches = batches_of(validation_path=written(tmp_path / "rows", ROWS), packing=True, validation=True)
    found = []
    for batch in (batches.at(step, 0, 1) for step in range(len(batches))):
        is_kept = batch["labels"] != -100
        found += zip(
            batch["input_ids"][is_kept].tolist(), batch["position_ids"][is_kept].tolist(), strict=True
        )
    assert len(batches) == 2
    assert sorted(found) == [(token, place) for row in ROWS for place, token in enumerate(row["input_ids"])]


def test_packing_is_refused_where_documents_would_see_each_other(tmp_path):
    data = {"path": written(tmp_path / "rows", ROWS), "packing": True}
    sections = {"cluster": {"device": "cpu", "devices_per_node": 1}, "model": {"weights": "random"}}
    with pytest.raises(InputError, match="cannot keep packed documents apart"):
        train(job(tiny("bloom"), data=data, training={"output_dir": str(tmp_path)}, **sections))


def test_random_tokens_must_be_asked_for(tmp_path):
    for data in ({}, {"validation_path": written(tmp_path / "rows", ROWS)}):
        with pytest.raises(InputError, match=r"no training data.*data\.synthetic"):
            batches_of(**data)


def test_the_fingerprint_follows_the_rows_and_their_order(tmp_path):
    path = written(tmp_path / "rows", ROWS)
    running = batches_of(path=path)
    assert firsts(running, [0]) == [0, 1, 2, 3]
    others = [batches_of(path=path, shuffle=True, seed=seed) for seed in (0, 1)]
    written(tmp_path / "rows", ROWS[::-1])
    assert (
        len(
            {
                each.fingerprint
                for each in (running, *others, batches_of(path=path), batches_of(synthetic=True))
            }
        )
        == 5
    )
    assert firsts(running, [1]) == [4, 5, 6, 7]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_files_as_people_save_them(tmp_path, encoding):
    tokenizer = saved_tokenizer(tmp_path)
    rows = [{"text": "é\u2028"}, {"text": "b"}]
    odd = tmp_path / "mes données [1].jsonl"
    odd.write_bytes("\r\n \r\n".join(json.dumps(row, ensure_ascii=False) for row in rows).encode(encoding))
    batches = batches_of(path=str(odd), tokenizer=str(tmp_path))
    assert tokenizer.decode(batches.at(0, 0, 1)["labels"][0, :6]) == "é\u2028</s>"
    clean = batches_of(path=written(tmp_path / "rows", rows), tokenizer=str(tmp_path))
    assert batches.fingerprint == clean.fingerprint


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        (b'{"input_ids": [1,', "not JSON"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b"[1, 2]", "not an object"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"txt": "a"}', "and has txt"),
        (b'{"text": 3}', "must be a string"),
        (b'{"text": "\\ud800"}', "surrogate"),
        (b'{"text": "a", "text": "b"}', "repeated"),
        (b'{"input_ids": []}', "no tokens"),
        (b'{"input_ids": [1, 300]}', "from 0 to 299"),
        (b'{"input_ids": [1, true]}', "whole numbers"),
        (b'{"input_ids": [1, NaN]}', "whole numbers"),
        (b'{"input_ids": [1, 2], "labels": [1]}', "labels has 1 items"),
        (b'{"input_ids": [1, 2], "Labels": [-100, 2]}', "has Labels, which is not read"),
        (b'{"input_ids": [1, 2], "completion_mask": [0, 1]}', "has completion_mask, which is not read"),
        (json.dumps({"messages": [*CHAT, {"role": "asistant", "content": "a"}]}).encode(), "mean assistant"),
        (b'{"messages": [{"content": "a"}]}', "message 1 needs a role"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "nothing to learn"),
        (json.dumps({"messages": CHAT}).encode(), "no chat template"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_reported_by_its_line(tmp_path, line, fault):
    saved_tokenizer(tmp_path)
    (tmp_path / "rows").write_bytes(b'{"input_ids": [1, 2]}\n\n' + line)
    with pytest.raises(InputError, match=f"line 3.*{fault}"):
        batches_of(path=str(tmp_path / "rows"), tokenizer=str(tmp_path))


def test_a_new_template_makes_a_new_index(tmp_path):
    path, seen = written(tmp_path / "rows", [{"messages": CHAT}]), set()
    for body in ("m.content", "m.content + '!'"):
        saved_tokenizer(tmp_path, TURNS.replace("BODY", body))
        seen.add(batches_of(path=path, tokenizer=str(tmp_path), seq_len=99).fingerprint)
    assert len(seen) == 2


@pytest.mark.parametrize("model_type", [None, "llama", "qwen2", "gpt2"])
def test_text_needs_a_real_tokenizer(tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(InputError, match=r"set data\.tokenizer"):
        batches_of(tmp_path if model_type else "tiny-llama", path=written(tmp_path / "rows", [{"text": "a"}]))


def test_a_damaged_or_unwritable_cache_is_named(tmp_path, monkeypatch):
    path = written(tmp_path / "rows", ROWS)
    monkeypatch.setenv("AUTOPAR_CACHE_DIR", str(tmp_path))
    batches_of(path=path)
    (index,) = tmp_path.glob("data/*.arrow")
    index.write_bytes(index.read_bytes().replace(b"\2\0\0\0" * 4, b"\3\0\0\0" * 4, 1))
    with pytest.raises(AutoparError, match="damaged"):
        batches_of(path=path).at(0, 0, 1)
    index.write_bytes(b"cut")
    assert firsts(batches_of(path=path), [0]) == [0, 1, 2, 3]
    monkeypatch.setenv("AUTOPAR_CACHE_DIR", path)
    with pytest.raises(InputError, match="set AUTOPAR_CACHE_DIR"):
        batches_of(path=path)


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS])
def test_a_file_system_without_locks_works(tmp_path, monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setenv("AUTOPAR_CACHE_DIR", str(tmp_path))
    path = written(tmp_path / "rows", ROWS[::-1])
    batches_of(path=path)  # which leaves a lock file behind
    monkeypatch.setattr(fcntl, "flock", flock)
    written(tmp_path / "rows", ROWS * 50)
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda _: firsts(batches_of(path=path), [0]), range(3)))
    assert found == [[0, 1, 2, 3]] * 3
    assert sorted(file.suffix for file in tmp_path.glob("data/*")) == [".arrow", ".json", ".lock"]


def test_the_tokenizer_is_never_loaded_under_the_lock(tmp_path, monkeypatch):
    saved_tokenizer(tmp_path)
    monkeypatch.setenv("AUTOPAR_CACHE_DIR", str(tmp_path))
    load, free_locks = AutoTokenizer.from_pretrained, []

    def watched(*args, **kwargs):
        for lock in tmp_path.glob("data/*.lock"):
            with lock.open() as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                free_locks.append(lock)
        return load(*args, **kwargs)

    monkeypatch.setattr(AutoTokenizer, "from_pretrained", watched)
    path = written(tmp_path / "rows", [*ROWS, {"text": "a"}])
    assert [len(batches_of(path=path, tokenizer=str(tmp_path))) for _ in ("built", "found")] == [3, 3]
    assert len(free_locks) == 2


def test_the_index_is_a_dataset_that_no_rank_holds_in_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOPAR_CACHE_DIR", str(tmp_path))
    batches = batches_of(path=written(tmp_path / "rows", ROWS * 1000))
    before = pyarrow.total_allocated_bytes()
    assert firsts(batches, [1023, 1024, 2499]) == [*range(2, 10), *range(6, 10)]  # across Arrow's batches
    assert pyarrow.total_allocated_bytes() - before < 10_000 and len(pickle.dumps(batches)) < 2000
    (index,) = tmp_path.glob("data/*.arrow")
    assert datasets.Dataset.from_file(str(index))[4097]["input_ids"] == ROWS[7]["input_ids"]


def test_a_cut_parquet_file_is_named(tmp_path):
    (tmp_path / "rows.parquet").write_bytes(b"PAR1 and no more")
    with pytest.raises(InputError, match=r"cannot read .*rows\.parquet as Parquet"):
        batches_of(path=str(tmp_path / "rows.parquet"))


def test_datasets_sources_give_the_same_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (tmp_path / "folder").mkdir()
    path = written(tmp_path / "folder" / "train.jsonl", ROWS)
    written(tmp_path / "folder" / "test.jsonl", ROWS[5:])
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    for name in (path, tmp_path / "folder", tmp_path / "saved"):
        assert batches_of(dataset=str(name)).fingerprint == batches_of(path=path).fingerprint
    held_out = batches_of(dataset=str(tmp_path / "folder"), validation_split="test", validation=True)
    assert firsts(held_out, [0]) == [5, 6, 7, 8]
    with pytest.raises(InputError, match="nope"):
        batches_of(dataset=str(tmp_path / "folder"), split="nope")
    with pytest.raises(InputError, match="line 1 has loss_mask"):
        batches_of(dataset=written(tmp_path / "masked.jsonl", [{"input_ids": [1, 2], "loss_mask": [0, 1]}]))
