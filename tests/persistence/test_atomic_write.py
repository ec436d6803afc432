import errno
import io
import itertools
import os
import shutil
import signal
import stat
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from stable_baselines3.common.save_util import open_path

from sb3_ext import RainbowDQN
from sb3_ext.persistence import atomic_write, files
from tests.agents import assert_same_weights, small

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]
OLD, NEW = b"old" * 50_000, b"newer" * 50_000


def ours(path, data=NEW):
    with atomic_write(path, "zip") as file:
        file.write(data)


def stock(path, data=NEW):
    with open_path(path, "w", suffix="zip") as file:
        file.write(data)


like_stock = pytest.mark.parametrize("save", [stock, ours])


@pytest.fixture
def target():
    """Not in tmp_path, which other users cannot enter."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        path = Path(folder, "best.zip")
        path.write_bytes(OLD)
        path.chmod(0o666)
        yield path


def in_child(function):
    """The errno that ``function`` raises, 0, or minus the signal that ends it."""
    if not (pid := os.fork()):
        try:
            function()
            os._exit(0)
        except OSError as error:
            os._exit(error.errno)
        finally:
            os._exit(255)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def unprivileged(save, path):
    def child():
        if os.getuid() == 0:
            os.setuid(65534)
        save(path)

    return in_child(child)


def test_an_open_temporary_file_gets_each_model_that_is_saved_to_its_name():
    with tempfile.NamedTemporaryFile(suffix=".zip") as file:
        for seed in (0, 1):
            model = small(RainbowDQN, seed=seed)
            model.save(file.name)
            file.seek(0)
            assert_same_weights(RainbowDQN.load(io.BytesIO(file.read())), model)


@like_stock
def test_a_read_only_file_raises(save, target):
    target.chmod(0o444)
    assert unprivileged(save, target) == errno.EACCES
    assert target.read_bytes() == OLD and os.listdir(target.parent) == [target.name]


@like_stock
@pytest.mark.parametrize("folder_mode", [0o555, 0o777])
def test_a_writable_file_is_written_in_any_folder_and_keeps_its_owner(save, folder_mode, target):
    target.parent.chmod(folder_mode)
    assert unprivileged(save, target) == 0
    assert (target.read_bytes(), target.stat().st_uid, os.listdir(target.parent)) == (NEW, os.getuid(), [target.name])


@like_stock
def test_a_pipe_stays_a_pipe(save, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.zip")
    with ThreadPoolExecutor() as pool:
        received = pool.submit(pipe.read_bytes)
        save(pipe)
    assert received.result() == NEW and pipe.is_fifo()


@like_stock
def test_a_device_stays_a_device(save, target):
    (link := target.with_name("null.zip")).symlink_to(os.devnull)
    assert unprivileged(save, link) == 0 and link.is_char_device()


@like_stock
@pytest.mark.parametrize("link", [os.link, os.symlink])
@pytest.mark.parametrize("data", [NEW, b"short"], ids=["longer", "shorter"])
def test_links_and_permissions_stay(save, link, data, target):
    target.chmod(0o640)
    link(target, other := target.with_name("other.zip"))
    save(other, data)
    assert other.samefile(target) and target.read_bytes() == data and stat.S_IMODE(target.stat().st_mode) == 0o640
    assert len(os.listdir(target.parent)) == 2


@like_stock
def test_a_folder_is_left_alone(save, tmp_path):
    (tmp_path / "model.zip").mkdir()
    with pytest.warns(UserWarning, match="is a folder"):
        save(tmp_path / "model")
    assert (tmp_path / "model.zip_2").read_bytes() == NEW and (tmp_path / "model.zip").is_dir()


@pytest.mark.parametrize("linked", [False, True])
def test_a_kill_before_any_line_leaves_a_whole_file(linked, target):
    def save_and_die(n_lines):
        lines = itertools.count()

        def trace(frame, event, _):
            if frame.f_code.co_filename == files.__file__ or frame.f_code is shutil.copyfileobj.__code__:
                if next(lines) == n_lines:
                    os.kill(os.getpid(), signal.SIGKILL)
                return trace

        sys.settrace(trace)
        ours(target)

    seen = set()
    for n_lines in itertools.count(0, 3):
        path = target.with_name(f"{n_lines}.zip")
        target.unlink()
        target.write_bytes(OLD)
        if linked:
            os.link(target, path)
        status = in_child(lambda n_lines=n_lines: save_and_die(n_lines))
        seen.add(target.read_bytes())
        if status != -signal.SIGKILL:
            break
    assert status == 0 and seen == {OLD, NEW}


def test_a_disk_that_fills_during_a_rewrite_leaves_every_name_whole(target, monkeypatch):
    def fill(source, file):
        file.write(source.read(10))
        raise OSError(errno.ENOSPC, "No space left on device")

    os.link(target, other := target.with_name("other.zip"))
    monkeypatch.setattr(shutil, "copyfileobj", fill)
    with pytest.raises(OSError, match="No space"):
        ours(target)
    assert (target.read_bytes(), other.read_bytes(), len(os.listdir(target.parent))) == (NEW, OLD, 2)
