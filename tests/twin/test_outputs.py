import pytest

from torchtwin import TorchtwinError
from torchtwin.files import atomic_file, atomic_folder


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "job.twin"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_file(path, force=True) as stream:
        stream.write(b"half")
        raise KeyboardInterrupt
    assert [(each.name, each.read_bytes()) for each in tmp_path.iterdir()] == [("job.twin", b"old")]


def test_the_second_of_two_writers_loses(tmp_path):
    path = tmp_path / "job.twin"
    with pytest.raises(TorchtwinError, match="--force"), atomic_file(path, force=False) as stream:
        stream.write(b"second")
        path.write_bytes(b"first")
    assert path.read_bytes() == b"first"


def test_forcing_a_folder_keeps_the_users_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(TorchtwinError, match="--force"), atomic_folder(tmp_path, force=False):
        pass
    with atomic_folder(tmp_path, force=True) as draft:
        (draft / "benchmark.py").write_text("new")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["benchmark.py", "notes.txt"]
