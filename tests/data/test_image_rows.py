"""Rows with images give what the model's processor gives, and a bad image is reported by its row."""

import base64
import io

import numpy as np
import pytest

import autopar
from autopar.config.loading import with_values
from autopar.data import Batches
from autopar.data.preview import preview_of
from autopar.errors import AutoparWarning, InputError
from autopar.plan.workload import workload_of
from tests.helpers import job
from tests.helpers.rows import chat, written
from tests.helpers.vision import IMAGE_TOKEN, THREE, TOWER, asking, picture, saved_processor, template_of

VOCAB = 269
TEXT = {"messages": chat("Why?", "So.")}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {family: tmp_path_factory.mktemp(family) for family in THREE}
    return {family: (folder, saved_processor(folder, family)) for family, folder in folders.items()}


@pytest.fixture
def job_of(models, tmp_path):
    picture(tmp_path / "a.png"), picture(tmp_path / "b.png", 8, 16)

    def made(rows, family="qwen2_5_vl", seq_len=96, **data):
        source = {"path": written(tmp_path / "rows.jsonl", rows)} if rows else {}
        return job(
            models[family][0],
            cluster={"device": "cpu", "devices_per_node": 2},
            training={"seq_len": seq_len, "global_batch_size": 2, "precision": "fp32"},
            data={"shuffle": False} | source | data,
        )

    return made


def first_batch(made):
    return {key: tensor.numpy() for key, tensor in Batches(made, VOCAB).at(0, 0, 1).items()}


@pytest.mark.parametrize("family", THREE)
def test_a_batch_is_what_the_processor_gives_and_only_answers_are_learned(models, job_of, family):
    messages = asking({}, "And\n", {}, "?") + chat("Why?", "Yes.")
    rows = [{"messages": messages, "images": ["a.png", "b.png"]}, TEXT]
    batch, processor = first_batch(job_of(rows, family)), models[family][1]
    text = processor.apply_chat_template(messages)
    expected = processor(text=[text], images=[[picture(), picture(None, 8, 16)]], return_tensors="np")
    length = expected["input_ids"].shape[1]
    assert batch.keys() == {"labels", *expected} and batch["attention_mask"][0].sum() == length
    for key, value in expected.items():
        np.testing.assert_array_equal(
            batch[key] if "pixel" in key or "grid" in key else batch[key][:1, :length], value
        )
    labels = batch["labels"][0]
    assert processor.tokenizer.decode(labels[labels != -100]) == "So.<end>Yes.<end>"
    tagged = first_batch(job_of(rows, family, chat_template=template_of(family, tags=True)))
    np.testing.assert_array_equal(tagged["labels"], batch["labels"])


def test_every_way_to_give_an_image_gives_the_same_batch(job_of, tmp_path):
    import datasets

    content = (tmp_path / "a.png").read_bytes()
    uri = f"data:image/png;base64,{base64.b64encode(content).decode()}"
    rows = [
        {"messages": asking({}, "Why?"), "images": ["a.png"]},
        {"messages": asking({"image": str(tmp_path / "a.png")}, "Why?")},
        {"messages": asking({"type": "image_url", "image_url": {"url": uri}}, "Why?")},
        {"messages": chat("Why?", "So."), "image": "a.png"},
        {"conversations": [{"from": "human", "value": "<image>Why?"}, {"from": "gpt", "value": "So."}]}
        | {"images": ["a.png"]},
    ]
    found = [first_batch(job_of([row])) for row in rows]
    table = datasets.Dataset.from_list([TEXT | {"images": [{"bytes": content, "path": "gone.png"}]}])
    table = table.cast_column("images", datasets.List(datasets.Image()))
    table.to_parquet(tmp_path / "rows.parquet"), table.save_to_disk(tmp_path / "saved")
    found.append(first_batch(job_of(None, path=str(tmp_path / "rows.parquet"))))
    found.append(first_batch(job_of(None, dataset=str(tmp_path / "saved"))))
    assert (found[0]["input_ids"][0] == IMAGE_TOKEN).sum() == 6
    for batch in found[1:]:
        np.testing.assert_equal(batch, found[0])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": asking({"path": "absent.png"})}, r"image 1 \(.*absent.png\) is no file"),
        ({"messages": asking({"path": "a.png"}, {"path": "rows.jsonl"})}, "image 2 .* is not an image"),
        ({"messages": asking({"path": "cut.png"})}, "cannot decode image 1"),
        ({"messages": asking({"url": "http://images.invalid/a.png"})}, "is a URL .* never fetched"),
        ({"messages": asking({}, {}), "images": ["a.png"]}, "lists 1 images, .* a place for 2"),
        ({"messages": chat("Draw.", "<image>"), "images": ["a.png"]}, "an answer with an image"),
        ({"text": "A cat.", "images": ["a.png"]}, "no conversation"),
        ({"text": "A <picture>."}, "image token in its text"),
        ({"messages": asking({"path": "a.png"}, "<picture>")}, "2 times for 1 images"),
    ],
)
def test_a_bad_row_is_named(job_of, tmp_path, row, message):
    (tmp_path / "cut.png").write_bytes((tmp_path / "a.png").read_bytes()[:-150])
    with pytest.raises(InputError, match=f"rows.jsonl, line 2.*{message}"):
        first_batch(job_of([{"messages": asking({"path": "a.png"})}, row]))


def test_truncation_cuts_before_an_image_and_not_within_it(job_of):
    rows = [{"messages": asking({"path": "a.png"}) + asking({"path": "b.png"})}]
    last = np.flatnonzero(first_batch(job_of(rows))["input_ids"][0] == IMAGE_TOKEN)[-1]
    with pytest.warns(AutoparWarning, match="truncated"):
        batch = first_batch(job_of(rows, seq_len=int(last), too_long="truncate"))
    assert batch["image_grid_thw"].tolist() == [[1, 4, 6]] * 2
    assert batch["mm_token_type_ids"].sum(1).tolist() == [6, 6]


def test_an_answer_with_a_sequence_of_its_own_has_only_the_images_before_it(job_of):
    rows = [{"messages": asking({"path": "a.png"}) + asking({"path": "b.png"})}]
    batch = first_batch(job_of(rows, chat_template=template_of("qwen2_5_vl").replace("<end>", "")))
    assert batch["image_grid_thw"].tolist() == [[1, 4, 6], [1, 4, 6], [1, 8, 4]]
    assert batch["mm_token_type_ids"].sum(1).tolist() == [6, 14]


def test_a_changed_image_is_other_data(job_of, tmp_path):
    made = job_of([{"messages": asking({"path": "a.png"})}])
    before, flipped = Batches(made, VOCAB), io.BytesIO()
    picture().rotate(180).save(flipped, "png")
    (tmp_path / "a.png").write_bytes(flipped.getvalue())
    with pytest.raises(InputError, match=r"line 1: image 1 .* has changed"):
        before.at(0, 0, 1)
    assert Batches(made, VOCAB).fingerprint != before.fingerprint


def test_text_alone_or_ignored_images_leave_the_tower_out(job_of):
    with_column = [TEXT | {"images": ["absent.png"]}]
    for make in (lambda: job_of([TEXT], "qwen3_5"), lambda: job_of(with_column, "qwen3_5", images=False)):
        assert workload_of(make()).graph.architecture == "Qwen3_5ForCausalLM"
        assert "pixel_values" not in first_batch(make())


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_the_tower_is_priced_from_the_data_and_in_the_first_stage(job_of, family):
    rows = [{"messages": asking({"path": "a.png"}, {"path": "b.png"})}, TEXT, TEXT, TEXT]
    made = with_values(
        job_of(rows, family), {"accelerator.pp_size": 2, "accelerator.pp_split": {"layers": [2, 2]}}
    )
    patches, most = workload_of(made).patches, 32 if family == "gemma3" else 56
    assert (patches.most, patches.mean) == (most, most / 4)
    assert preview_of(made, 1).totals.images == 2
    changes = [{}, {"training.vision_tokens": most}, {"training.freeze": [TOWER[family]]}]
    counted, stated, frozen = (autopar.estimate(with_values(made, change)) for change in changes)
    assert frozen.step_time_s < counted.step_time_s < stated.step_time_s
    assert counted.stages[0].peak_memory_gib == pytest.approx(stated.stages[0].peak_memory_gib)
    activations = [[s.memory_breakdown_gib["activations"] for s in e.stages] for e in (frozen, counted)]
    assert activations[0][0] < activations[1][0] and activations[0][1] == activations[1][1]
