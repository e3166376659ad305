import io
import random

import e2b
import pytest
from e2b import FileNotFoundException, FileType, InvalidArgumentException

from conftest import until


def test_read_and_write(box):
    written = box.files.write("~/new dir/é%.txt", "é")
    assert (written.name, written.path) == ("é%.txt", "/home/user/new dir/é%.txt")
    assert box.files.read("new dir/é%.txt", user="user") == "é"
    many = box.files.write_files(
        [{"path": "/tmp/a/b", "data": b""}, {"path": "c d/é", "data": "2"}]
    )
    assert [(it.path, box.files.read(it.path)) for it in many] == [
        ("/tmp/a/b", ""),
        ("/home/user/c d/é", "2"),
    ]


@pytest.mark.parametrize("gzip", [False, True])
def test_large_transfers(box, gzip):
    content = random.Random(1).randbytes(10_000) * 3_000
    for data in (content, io.BytesIO(content)):
        box.files.write("large", data, gzip=gzip)
        assert b"".join(box.files.read("large", format="stream", gzip=gzip)) == content
        box.files.remove("large")


def test_directories(box):
    assert (box.files.make_dir("top/inner"), box.files.make_dir("top")) == (True, False)
    box.files.write("top/inner/file", "abc")
    box.commands.run("ln -s inner/file top/link")
    assert [it.path for it in box.files.list("top")] == [
        "/home/user/top/inner",
        "/home/user/top/link",
    ]
    assert [it.name for it in box.files.list("/home/user/top", depth=2)] == [
        "inner",
        "file",
        "link",
    ]
    assert box.files.get_info("top/link").symlink_target == "/home/user/top/inner/file"
    info = box.files.rename("top/inner/file", "other/file")
    assert (info.path, info.type, info.size, info.mode) == (
        "/home/user/other/file",
        FileType.FILE,
        3,
        0o644,
    )
    assert (info.permissions, info.owner, info.group) == ("-rw-r--r--", "user", "user")
    for _ in range(2):
        box.files.remove("top")
    assert (box.files.exists("top"), box.files.exists("other")) == (False, True)


def test_each_failure_has_its_exception(box):
    box.files.write("file", "")
    files = box.files
    for call in (
        files.read,
        files.get_info,
        files.list,
        files.watch_dir,
        lambda it: files.rename(it, "b"),
    ):
        with pytest.raises(FileNotFoundException):
            call("missing")
    for call, path in [
        (files.read, "/tmp"),
        (lambda it: files.write(it, ""), "/tmp"),
        (files.list, "file"),
        (files.make_dir, "file"),
        (files.watch_dir, "file"),
        (files.remove, ""),
    ]:
        with pytest.raises(InvalidArgumentException):
            call(path)
    with pytest.raises(e2b.AuthenticationException):
        files.read("file", user="missing")
    with pytest.raises(e2b.SandboxException):
        files.write("/usr/a", "")
    with pytest.raises(e2b.TemplateException):
        files.write("a", "", metadata={"a": "1"})


def test_watching(box):
    box.files.make_dir("top/inner")
    watch, seen = box.files.watch_dir("top", recursive=True), []
    box.files.write("top/inner/a", "1")
    box.commands.run("cd top; mv inner/a b; chmod 600 b; rm b")

    def has_all():
        seen.extend(f"{it.type.value} {it.name}" for it in watch.get_new_events())
        return "remove b" in seen

    until(has_all)
    assert seen == [
        "create inner/a",
        "write inner/a",
        "rename inner/a",
        "create b",
        "chmod b",
        "remove b",
    ]
    watch.stop()


def test_a_watch_ends_with_its_directory(box):
    box.files.make_dir("dir")
    watch = box.files.watch_dir("dir")
    box.commands.run("rmdir dir; mkdir dir")
    assert [it.type.value for it in until(watch.get_new_events)] == ["remove"]
    with pytest.raises(Exception, match="directory is gone"):
        watch.get_new_events()


def test_odd_paths(box):
    box.files.write_files([{"path": it, "data": "x"} for it in ("a", "b\\c")])
    assert [box.files.exists(it) for it in ("b\\c", "a/x")] == [True, False]


def test_a_name_is_never_stored_as_another(box):
    with pytest.raises(InvalidArgumentException, match="write it alone"):
        box.files.write_files([{"path": it, "data": "x"} for it in ('q"q', "a%20b")])
    box.files.write('q"q', "x")
    box.files.write_files([{"path": it, "data": "x"} for it in ("100%", "a%20b")])
    names = {it.name for it in box.files.list(".")}
    assert {'q"q', "100%", "a%20b"} <= names
    assert "q%22q" not in names
