from pathlib import Path

import pytest

from sb3_ext.zoo.records import read_records
from sb3_ext.zoo.sweeps import run as timed
from tests.zoo.commands import run, write_tiny

# Only the evaluations' envs raise at a forbidden action.
STRICT = "--eval-env-kwargs lenient:false --env-kwargs lenient:true"
every_env = pytest.mark.parametrize("env", ["Masked-v0", "InfoMasked-v0"])


@every_env
@pytest.mark.parametrize("algo", ["rainbow", "reinforce"])
def test_evaluations_and_enjoy_obey_the_envs_masks(algo, env, capsys):
    write_tiny(algo, normalize=True, env_wrapper="gymnasium.wrappers.FlattenObservation")
    flags = f"--algo {algo} --env {env} --gym-packages tests.zoo.envs --device cpu"
    own = "--seed 0 --log-folder out --final-episodes 9"
    timed.main(f"{own} {flags} {STRICT} -conf tiny --eval-freq 50 --n-eval-envs 2 --verbose 0".split())
    (record,) = read_records("out")
    assert len(record.returns) == 9 and len(record.evaluations) >= 2
    run(f"enjoy {flags} -f out --no-render -n 50 --env-kwargs lenient:false")
    assert "Mean reward" in capsys.readouterr().out


@every_env
def test_trials_obey_them_too(env):
    write_tiny("reinforce")
    flags = f"--algo reinforce --env {env} --gym-packages tests.zoo.envs --device cpu {STRICT}"
    run(f"train {flags} -conf tiny --seed 0 -optimize --n-trials 1 --no-optim-plots")
    (report,) = Path("logs/reinforce").glob("*.csv")
    assert "COMPLETE" in report.read_text()
