import json

import autopar
from autopar.analysis.data_effects import data_effects
from tests.helpers import job


def test_packing_is_offered_with_a_smaller_micro_batch_where_only_that_fits(tmp_path):
    lengths = [4096] + 200 * [16]
    (path := tmp_path / "rows.jsonl").write_text(
        "".join(json.dumps({"input_ids": [1] * n}) + "\n" for n in lengths)
    )
    stated = job(
        cluster={"device": "rtx-4090", "devices_per_node": 1, "memory_gib": 1},
        training={"seq_len": 4096, "global_batch_size": 32, "micro_batch_size": 32},
        data={"path": str(path)},
    )
    packing = data_effects(stated, autopar.estimate(stated)).changes[0]
    assert packing.values == {"data.packing": True, "training.micro_batch_size": 1}
