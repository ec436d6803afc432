import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def build(kind, source):
    script = f"from setuptools import build_meta; build_meta.build_{kind}({str(Path('dist').resolve())!r})"
    subprocess.run([sys.executable, "-c", script], cwd=source, check=True, capture_output=True)


def test_a_wheel_from_the_sdist_has_every_module_the_configs_and_the_command():
    for name in ("sb3_ext", "zoo_configs"):
        shutil.copytree(ROOT / name, f"source/{name}", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    build("sdist", "source")
    with tarfile.open(next(Path("dist").glob("*.tar.gz"))) as sdist:
        sdist.extractall("unpacked", filter="data")
    build("wheel", next(Path("unpacked").iterdir()))

    modules = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("sb3_ext/**/*.py")}
    configs = {f"sb3_ext/zoo/{path.relative_to(ROOT).as_posix()}" for path in ROOT.glob("zoo_configs/**/*.yml")}
    with zipfile.ZipFile(next(Path("dist").glob("*.whl"))) as wheel:
        files = {name for name in wheel.namelist() if ".dist-info/" not in name}
        (entry_points,) = (wheel.read(name) for name in wheel.namelist() if name.endswith("entry_points.txt"))
    assert files == modules | configs | {"sb3_ext/py.typed"}, "a new package must be listed in pyproject.toml"
    assert b"sb3-ext = sb3_ext.cli:main" in entry_points
