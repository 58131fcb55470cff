import asyncio
import re
import threading

import pytest

from tests.support.folders import FORBIDDEN, SECRET, desk_in, lay_traps, write_files
from workers.tools import working
from workers.tools.working import bash, edit, glob, grep, read, write


@pytest.fixture
def desk(tmp_path):
    inputs = write_files(tmp_path / "inputs", {"notes/given.txt": "hello from an input\n"})
    return desk_in(lay_traps(tmp_path / "workspace"), inputs)


async def text_of(tool, desk, **arguments):
    reply = await tool.call(desk, arguments)
    assert not reply.is_error, reply.text
    return reply.text


async def error_of(tool, desk, **arguments):
    reply = await tool.call(desk, arguments)
    assert reply.is_error, reply.text
    return reply.text


@pytest.mark.parametrize("path", FORBIDDEN)
async def test_every_tool_refuses_a_forbidden_path(desk, path):
    path = path.replace("ROOT", str(desk.cwd))
    for tool, more in [
        (read, {}),
        (write, {"content": "x"}),
        (edit, {"old_string": SECRET, "new_string": "x"}),
        (grep, {"pattern": "."}),
        (glob, {"pattern": "*"}),
    ]:
        assert re.search("refused|not a valid path", await error_of(tool, desk, path=path, **more))
    for tool, arguments in [(glob, {"pattern": path}), (grep, {"pattern": "s3cr3t", "glob": path})]:
        reply = await tool.call(desk, arguments)
        assert reply.is_error or reply.text in ("No match.", "No file matches.")
    assert (desk.cwd / "leak.txt").read_text() == (desk.cwd / ".env").read_text() == SECRET


async def test_a_search_covers_the_working_folder_and_the_inputs_but_no_secret(desk):
    given = desk.inputs / "notes/given.txt"
    assert await text_of(glob, desk, pattern="{**/,.*/**/}{*,.*}") == f"{given}\nsrc/main.py"
    assert await text_of(grep, desk, pattern="HELLO|s3cr3t", ignore_case=True) == (
        f"{given}:1:hello from an input\nsrc/main.py:1:print('hello')"
    )
    assert await text_of(grep, desk, pattern="hello", glob="*.py", files_only=True) == "src/main.py"


async def test_an_input_is_read_by_its_path_or_its_name_but_is_no_way_out(desk):
    for path in (f"{desk.inputs}/notes/given.txt", "notes/given.txt"):
        assert await text_of(read, desk, path=path) == "hello from an input\n"
    assert "refused" in await error_of(read, desk, path=f"{desk.inputs}/../outside/secret.txt")
    assert "refused" in await error_of(write, desk, path=f"{desk.inputs}/notes/given.txt", content="x")


async def test_pages_of_a_file_join_to_its_exact_text(desk):
    text = "字😀 one line\r\n" * 4000
    write_files(desk.cwd, {"long.txt": text})
    pages, offset = [], 0
    while offset is not None:
        page = await text_of(read, desk, path="long.txt", offset=offset)
        footer = re.search(r"\n\[\d+ characters in all; next_offset=(\d+)\]\Z", page)
        pages.append(page[: footer.start()] if footer else page)
        offset = int(footer[1]) if footer else None
    assert len(pages) == 4
    assert "".join(pages) == text
    assert await text_of(read, desk, path="long.txt", line=4000) == "字😀 one line\r\n"


async def test_a_regular_expression_that_never_ends_is_stopped(desk, monkeypatch):
    monkeypatch.setattr(working, "GREP_SECONDS", 0.5)
    write_files(desk.cwd, {"a.txt": "a" * 100 + "b"})
    assert "took too long" in await error_of(grep, desk, pattern="(a+)+$")


async def test_grep_explains_a_bad_pattern_and_bounds_its_output(desk):
    assert "not a valid Python regular expression" in await error_of(grep, desk, pattern="(")
    write_files(desk.cwd, {"a.txt": ("x" * 5000 + "needle\n") * 1000, "b.bin": b"\0needle"})
    found = await text_of(grep, desk, pattern="needle$")
    assert found.splitlines()[0].endswith("needle")
    assert found.endswith("Narrow the pattern, the path or the glob.]")
    assert len(found) < 17_000


async def test_write_creates_folders_and_edit_keeps_the_mode_and_every_other_byte(desk):
    await text_of(write, desk, path="new/deep/a.txt", content="é\n")
    assert (desk.cwd / "new/deep/a.txt").read_bytes() == "é\n".encode()
    script = write_files(desk.cwd, {"run.sh": b"\xe9\r\none\r\ntwo\r\n"}) / "run.sh"
    script.chmod(0o750)
    await text_of(edit, desk, path="run.sh", old_string="one\ntwo", new_string="1\n2")
    assert script.read_bytes() == b"\xe9\r\n1\r\n2\r\n"
    assert script.stat().st_mode & 0o777 == 0o750


async def test_an_edit_that_is_ambiguous_absent_or_huge_changes_nothing(desk):
    write_files(desk.cwd, {"a.txt": "x" * 10_000})
    assert "10000 times" in await error_of(edit, desk, path="a.txt", old_string="x", new_string="y")
    assert "is not in" in await error_of(edit, desk, path="a.txt", old_string="q", new_string="y")
    huge = {"old_string": "x", "new_string": "y" * 10_000, "replace_all": True}
    assert "larger than" in await error_of(edit, desk, path="a.txt", **huge)
    assert "is a folder" in await error_of(write, desk, path="src", content="")
    assert "Cannot write" in await error_of(write, desk, path="a.txt/b", content="")
    assert (desk.cwd / "a.txt").read_text() == "x" * 10_000


async def test_parallel_edits_of_one_file_all_land(desk):
    write_files(desk.cwd, {"a.txt": "".join(f"<{n}>" for n in range(30))})
    await asyncio.gather(*(text_of(edit, desk, path="a.txt", old_string=f"<{n}>", new_string=".") for n in range(30)))
    assert (desk.cwd / "a.txt").read_text() == "." * 30


async def test_bash_runs_in_the_working_folder_and_reports_a_failure_first(desk):
    assert await text_of(bash, desk, command="cat src/main.py") == "print('hello')\n"
    assert await error_of(bash, desk, command="echo no >&2; exit 4") == "[The command exited with status 4.]\nno\n"
    assert "did not run" in await error_of(bash, desk, command="a\0b")


async def test_the_output_of_bash_counts_as_progress(desk):
    signs = []
    desk.progress = lambda: signs.append(True)
    for command, count in (("true", 0), ("echo", 1)):
        await text_of(bash, desk, command=command)
        assert len(signs) == count


async def test_bash_stops_a_command_that_hangs_or_floods(desk):
    assert "stopped after timeout_ms=200" in await error_of(bash, desk, command="sleep 600", timeout_ms=200)
    assert "characters of output" in (await error_of(bash, desk, command="yes"))[:100]


async def test_long_replies_that_are_kept_at_once_can_all_be_read(desk):
    def keep(fresh, together, text):
        together.wait()
        return fresh.keep(text)

    for _ in range(50):
        fresh, together = desk_in(desk.cwd), threading.Barrier(2)
        files = await asyncio.gather(*(asyncio.to_thread(keep, fresh, together, text) for text in "ab"))
        assert [await text_of(read, fresh, path=str(file)) for file in files] == ["a", "b"]
        fresh.close()
