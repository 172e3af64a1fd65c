"""Format 2 of a calibration, fitted to two runs whose figures are made up. The file never changes."""

from pathlib import Path

import yaml

import autopar
from tests.helpers import job


def test_the_calibration_keeps_its_factors_and_spreads():
    path = Path(__file__).parent / "v2/calibration.yaml"
    stored, loaded = yaml.safe_load(path.read_text()), autopar.Calibration.load(path)
    assert stored.pop("version") == 2 and stored.items() <= loaded.to_dict().items()
    shipped, calibrated = (autopar.estimate(job(), each) for each in (None, loaded))
    assert calibrated.step_time_s > shipped.step_time_s
    assert shipped.thin_evidence and not calibrated.thin_evidence
