import csv
import json

import huggingface_hub
import pytest

from autopar.errors import InputError
from autopar.graph.cache import graph_of
from autopar.models.source import presets, source_of
from tests.helpers import SHARED, config_file, job, needs_shared, tiny
from tests.helpers.versions import FALCON_HAS_OWN_ATTENTION

# Of the published configs, as Transformers builds them. The last two follow from their dimensions.
PARAMETERS = {
    "llama-3.2-1b": 1_235_814_400,
    "llama-3.1-8b": 8_030_261_248,
    "llama-3.1-70b": 70_553_706_496,
    "llama-3.1-405b": 405_853_388_800,
    "mistral-7b": 7_241_732_096,
    "mixtral-8x7b": 46_702_792_704,
    "gemma-2-9b": 9_241_705_984,
    "qwen3-32b": 32_762_123_264,
    "qwen3-30b-a3b": 30_532_122_624,
    "qwen3-235b-a22b": 235_093_634_560,
    "qwen3-next-80b-a3b": 79_674_391_296,
    "gpt-oss-20b": 20_914_757_184,
    "deepseek-v3": 671_026_404_352,
    "gpt3-175b": 96 * (12 * 12288**2 + 13 * 12288) + (50257 + 2048 + 2) * 12288,
    "tiny-llama": 4 * 64 * (2 * 64 + 2 * 32 + 3 * 192 + 2) + (2 * 256 + 1) * 64,
}
INDEX = SHARED / "models" / "index.csv"
PUBLISHED = list(csv.DictReader(INDEX.read_text().splitlines())) if INDEX.exists() else []


@pytest.mark.parametrize("name", presets())
def test_presets_have_the_published_parameter_counts(name):
    assert graph_of(job(name)).parameter_count == PARAMETERS[name]


@needs_shared
@pytest.mark.parametrize("row", PUBLISHED, ids=[row["name"] for row in PUBLISHED])
def test_published_configs(row):
    published = job(SHARED / "models" / row["name"])
    if not row["parameters"]:
        with pytest.raises(InputError, match=r"^[^\n]*needs remote code[^\n]*ModelSpec[^\n]*$"):
            graph_of(published)
        return
    graph = graph_of(published)
    assert (graph.parameter_count, len(graph.layers)) == (int(row["parameters"]), int(row["layers"]))
    is_own = graph.model_type == "falcon" and FALCON_HAS_OWN_ATTENTION
    assert graph.attention == ("sdpa" if is_own else "autopar")
    assert not {"tp", "pp", "train"} & graph.unsupported.keys()


def test_a_folder_a_file_and_a_hub_id_give_the_same_config(tmp_path, monkeypatch):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(tiny("llama")))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repo, file, revision: tmp_path / file)
    folder, file, hub = (source_of(job(name).model) for name in (tmp_path, path, "owner/model"))
    assert folder.config == file.config == hub.config == tiny("llama")
    assert (folder.folder, file.folder, hub.hub_id) == (tmp_path, None, "owner/model")


def test_an_unreachable_hub_gives_the_way_out(monkeypatch):
    def offline(repo, file, revision):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(InputError, match=r"cannot be reached.*needs no hub"):
        source_of(job("owner/model").model)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{", "not valid JSON"),
        ("[]", "no model_type"),
        ('{"a": 1, "a": 2}', "repeated"),
        (None, "cannot read"),
    ],
)
def test_a_bad_config_file_is_named(tmp_path, text, words):
    if text:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(InputError, match=words):
        source_of(job(tmp_path).model)


def test_a_misspelt_preset_gets_a_suggestion():
    with pytest.raises(InputError, match=r"did you mean llama-3\.1-70b"):
        source_of(job("llama3.1-70b").model)


def test_remote_code_is_not_run_and_its_twin_is_offered():
    remote = {"auto_map": {"AutoConfig": "code.Config"}, "architectures": ["LlamaForCausalLM"]}
    path = config_file(tiny("llama") | remote | {"model_type": "house_llama"})
    with pytest.raises(InputError, match=r"model\.config_overrides\.model_type=llama"):
        graph_of(job(path))
    assert graph_of(job(path, model={"config_overrides": {"model_type": "llama"}})).model_type == "llama"
