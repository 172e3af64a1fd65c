import json
import pickle
import sys
import tracemalloc
from collections import Counter

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from autopar.errors import AutoparError, AutoparWarning, InputError
from autopar.training.data import Batches
from autopar.training.data.batches import shuffled
from tests.helpers import job, tiny

VOCAB = 300
ROWS = [{"input_ids": [row] * (2 + row % 5)} for row in range(10)]
CHAT = [
    {"role": role, "content": content}
    for role, content in [("user", "yes"), ("assistant", "yes"), ("user", "é?"), ("assistant", "why|né")]
]
PROMPT = "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
TURNS = "{% for m in messages %}<s>{{ m.role }}\n{{ BODY }}</s>{% endfor %}"


def written(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def batches_of(source="tiny-llama", *, seq_len=8, seed=0, validation=False, **data):
    training = {"seq_len": seq_len, "global_batch_size": 4, "seed": seed}
    cluster = {"devices_per_node": 1}
    made = job(source, training=training, cluster=cluster, data={"shuffle": False} | data)
    return Batches(made, VOCAB, validation)


def firsts(batches, steps):
    return [token for step in steps for token in batches.at(step, 0, 1)["input_ids"][:, 0].tolist()]


def saved_tokenizer(folder, template=None):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: token for token, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return tokenizer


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
    batches = batches_of(**data and data | {"path": written(tmp_path / "rows", ROWS)})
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
    with pytest.raises(InputError, match="cannot keep packed documents apart"):
        batches_of(tiny("bloom"), path=written(tmp_path / "rows", ROWS), packing=True)


def test_one_warning_counts_the_truncated_rows_on_every_run(tmp_path):
    path = written(tmp_path / "rows", ROWS)
    for _ in range(2):
        with pytest.warns(AutoparWarning, match="4 of 10 rows are longer") as caught:
            assert batches_of(path=path, seq_len=4).at(1, 0, 1)["input_ids"][0].tolist() == [4] * 4
        assert len(caught) == 1


def test_the_fingerprint_follows_the_rows_and_their_order(tmp_path):
    path = written(tmp_path / "rows", ROWS)
    running = batches_of(path=path)
    assert firsts(running, [0]) == [0, 1, 2, 3]
    others = [batches_of(path=path, shuffle=True, seed=seed) for seed in (0, 1)]
    written(tmp_path / "rows", ROWS[::-1])
    assert len({each.fingerprint for each in (running, *others, batches_of(path=path), batches_of())}) == 5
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


@pytest.mark.parametrize(
    ("template", "learned"),
    [
        (TURNS.replace("BODY", "m.content") + PROMPT, "yes</s>why|né</s>"),
        (TURNS.replace("BODY", "m.content"), "yes</s>why|né</s>"),
        (
            TURNS.replace("BODY", "m.content if loop.last else m.content.split('s')[0]") + PROMPT,
            "ye</s>why|né</s>",
        ),
        (
            "{% for m in messages %}{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
            "{% endgeneration %}{% else %}{{ m.content }}{% endif %}</s>{% endfor %}",
            "yeswhy|né",
        ),
    ],
    ids=["appending", "no prompt", "rewriting", "tagged"],
)
def test_only_the_assistant_is_learned(tmp_path, template, learned):
    tokenizer = saved_tokenizer(tmp_path, template)
    (tmp_path / "config.json").write_text(json.dumps(tiny("llama")))
    batch = batches_of(tmp_path, path=written(tmp_path / "rows", [{"messages": CHAT}]), seq_len=99).at(
        0, 0, 4
    )
    assert tokenizer.decode(batch["labels"][batch["labels"] != -100]) == learned
    real = batch["input_ids"][batch["attention_mask"] == 1]
    assert real.tolist() == tokenizer.apply_chat_template(CHAT)["input_ids"]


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
    (index,) = tmp_path.glob("data/*.rows")
    index.write_bytes(b"\1" + index.read_bytes()[1:])
    with pytest.raises(AutoparError, match="damaged"):
        batches_of(path=path).at(0, 0, 1)
    index.write_bytes(b"cut")
    assert firsts(batches_of(path=path), [0]) == [0, 1, 2, 3]
    monkeypatch.setenv("AUTOPAR_CACHE_DIR", path)
    with pytest.raises(InputError, match="set AUTOPAR_CACHE_DIR"):
        batches_of(path=path)


def test_memory_does_not_grow_with_the_file(tmp_path):
    peaks = []
    for copies in (1, 10, 400):
        path = written(tmp_path / f"{copies}", ROWS * copies)
        tracemalloc.start()
        batches = batches_of(path=path, shuffle=True)
        batches.at(0, 0, 1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert len(pickle.dumps(batches)) < 2000
    assert peaks[2] - peaks[1] < 200_000  # buffers; the rows themselves take over 1 MB


def test_datasets_sources_give_the_same_rows(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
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
    with pytest.raises(InputError, match="row 1 has loss_mask"):
        batches_of(dataset=written(tmp_path / "masked.jsonl", [{"input_ids": [1, 2], "loss_mask": [0, 1]}]))
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match="pip install datasets"):
        batches_of(dataset=path)
