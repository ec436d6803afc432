from pathlib import Path

import pytest

from sb3_ext.zoo import run as timed
from sb3_ext.zoo.records import read_records
from tests.zoo.commands import run, write_tiny

ENV = "--env Masked-v0 --gym-packages tests.zoo.envs --device cpu"


@pytest.mark.parametrize("algo", ["rainbow", "reinforce"])
def test_evaluations_and_enjoy_obey_the_envs_masks(algo, capsys):
    write_tiny(algo)
    own = f"--algo {algo} --seed 0 --log-folder out --final-episodes 3"
    timed.main(f"{own} {ENV} -conf tiny --eval-freq 50 --verbose 0".split())
    (record,) = read_records("out")
    assert len(record.returns) == 3 and len(record.evaluations) >= 2
    run(f"enjoy --algo {algo} {ENV} -f out --no-render -n 50")
    assert "Mean reward" in capsys.readouterr().out


def test_trials_obey_them_too():
    write_tiny("reinforce")
    run(f"train --algo reinforce {ENV} -conf tiny --seed 0 -optimize --n-trials 1 --no-optim-plots")
    (report,) = Path("logs/reinforce").glob("*.csv")
    assert "COMPLETE" in report.read_text()
