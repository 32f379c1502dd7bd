import base64
import dataclasses
import hashlib
import http
import json
import os
from pathlib import Path

import pydantic
import pytest
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import StructuredTool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from tests.support.agents import QUESTION, agent_with, prose
from tests.support.trail import assert_verified, record, stored_steps

DATA = b"a,b\n1,\xff\n"
HASH = hashlib.sha256(DATA).hexdigest()


@dataclasses.dataclass
class Report:
    name: str
    path: Path


class ReportModel(pydantic.BaseModel):
    name: str
    path: Path


def local_report():
    @dataclasses.dataclass
    class Local:
        name: str
        path: str

    return Local("a <b> c", "out.csv")


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    Path("out.csv").write_bytes(DATA)
    return tmp_path / "work"


def tool_returning(result):
    return StructuredTool.from_function(lambda: result, name="export", description="x")


@pytest.fixture
def files_of(anchorer, store, no_warnings):
    def run(result, how="artifact", **artifacts):
        before = len(stored_steps(store))
        if how == "direct":
            record(anchorer, tool_returning(result), {}, artifacts=artifacts)
        else:
            wrapped = ("done", result) if how == "artifact" else result
            agent = agent_with(lambda key: wrapped, artifact=how == "artifact")
            record(anchorer, agent, QUESTION, artifacts=artifacts)
        return [step for step in stored_steps(store)[before:] if step.type.startswith("artifact")]

    return run


@pytest.mark.parametrize("how", ["artifact", "agent", "direct"])
@pytest.mark.parametrize(
    "result",
    [
        DATA,
        bytearray(DATA),
        "out.csv",
        Path("out.csv"),
        {"name": "report", "path": "out.csv"},
        {"name": "report", "path": Path("out.csv"), "rows": {1, 2}},
        [{"name": "report", "path": "./out.csv"}],
        Report("the report's", Path("out.csv")),
        ReportModel(name="a name=x", path=Path("out.csv")),
        local_report(),
        {"name": "report", "path": Path("out.csv"), "status": http.HTTPStatus.OK},
        {"name": "\udce9", "path": "out.csv", "mean": float("nan"), "text": "x" * 2**20},
        [{"type": "file", "name": "report", "path": "out.csv"}],
    ],
)
def test_every_shape_gives_one_record(result, how, files_of, store):
    (file,) = files_of(result, how)
    assert file.record["event"] == {"content_hash": HASH, "content_length": len(DATA)}
    assert (file.metadata["artifact"]["sha256"], file.content) == (HASH, None)
    (end,) = stored_steps(store, "tool_end")
    assert file.metadata["run"]["run_id"] == end.metadata["run"]["run_id"]
    assert file.metadata["run"]["seq"] == end.metadata["run"]["seq"] + 1


def test_a_file_in_a_long_result(files_of):
    (file,) = files_of(json.dumps({"name": "a", "path": "out.csv", "log": "x" * 99_000}), "direct")
    assert file.metadata["artifact"]["sha256"] == HASH


def test_a_command_with_no_call_id_is_not_credited_with_older_files(files_of):
    older, newer = (ToolMessage("x", tool_call_id=each, artifact=DATA) for each in "ab")
    assert files_of(Command(update={"messages": [older, newer]}), "direct") == []


def test_a_list_of_artifacts(files_of):
    first, second = files_of(
        ({"path": "out.csv", "content_type": "text/csv"}, b"", {"rows": 3}, "prose")
    )
    assert first.metadata["artifact"] == {
        "name": "out.csv",
        "path": "out.csv",
        "content_type": "text/csv",
        "byte_length": len(DATA),
        "sha256": HASH,
    }
    assert second.metadata["artifact"]["byte_length"] == 0


def test_a_lone_block_of_text_is_the_whole_result(files_of):
    block = {"type": "text", "text": "out.csv"}
    assert (len(files_of([block], "agent")), files_of([block, block], "agent")) == (1, [])


def test_a_file_in_both_text_and_artifact_counts_once(files_of):
    text, artifact = '{"name": "a", "path": "./out.csv"}', {"name": "a", "path": "out.csv"}
    assert len(files_of(ToolMessage(text, artifact=artifact, tool_call_id="c"), "direct")) == 1


def test_a_command_counts_only_its_own_message(files_of):
    earlier = ToolMessage("old", tool_call_id="earlier", artifact=b"old")
    own = ToolMessage("done", tool_call_id="call_0_0", artifact=Path("out.csv"))
    (file,) = files_of(Command(update={"messages": [earlier, own]}), "agent")
    assert file.metadata["artifact"]["sha256"] == HASH


@pytest.mark.parametrize("how", ["agent", "direct"])
@pytest.mark.parametrize(
    "result",
    [
        pytest.param(prose(100_000, 1), id="prose"),
        *("", "a\0b", "saved to out.csv", ".", "missing.csv", "x" * 3000, "\ud83d", "b'unfinished"),
        *({"path": "out.csv"}, ["out.csv"], "name and path", {"name": 1, "path": 2}, None),
    ],
)
def test_what_is_no_file(result, how, files_of):
    assert files_of(result, how) == []


@pytest.mark.parametrize("name", [".env", "with space é.txt", os.fsdecode(b"latin-\xe9")])
def test_odd_names_and_empty_files(name, files_of):
    Path(name).touch()
    (file,) = files_of(name, "direct")
    assert file.metadata["artifact"]["sha256"] == hashlib.sha256().hexdigest()


def test_bytes_stay_out_of_every_later_step(anchorer, store):
    agent = agent_with(
        lambda key: ("done", [DATA]), rounds=2, artifact=True, checkpointer=InMemorySaver()
    )
    for _ in range(2):
        record(anchorer, agent, QUESTION, {"configurable": {"thread_id": "t"}})
    record(anchorer, tool_returning(DATA) | RunnableLambda(len), {})
    everything = b"".join(step.content or b"" for step in stored_steps(store))
    assert base64.b64encode(DATA) not in everything
    assert everything.count(HASH.encode()) > 10


@pytest.mark.parametrize("result", [DATA, "out.csv"])
def test_store_keeps_the_bytes(result, files_of, anchorer, store):
    (file,) = files_of(result, store=True)
    assert (file.content, file.metadata["artifact"]["stored"]) == (DATA, True)
    anchorer.close()
    assert_verified(store)


def reason(files):
    (file,) = files
    assert file.type == "artifact_unreadable"
    assert file.value == {**file.metadata["artifact"], "salt": file.value["salt"]}
    assert {"name", "message"} <= file.value.keys()
    return file.value["reason"]


def test_nothing_outside_the_root_is_opened(root, files_of, monkeypatch):
    outside = root.parent / "workshop" / "x"
    outside.parent.mkdir()
    outside.write_text("private")
    Path("link").symlink_to(outside)
    Path("folder-link").symlink_to(outside.parent)
    opened = []
    real_open = os.open
    monkeypatch.setattr(
        os, "open", lambda path, *a, **k: opened.append(path) or real_open(path, *a, **k)
    )
    for path in (str(outside), "../workshop/x", "link", "folder-link/x", Path("../absent")):
        assert reason(files_of(path)) == "outside_root"
    assert opened == []


def test_a_link_swapped_in_after_the_check_is_not_followed(root, files_of, monkeypatch):
    (root.parent / "x").write_text("private")
    Path("sub").mkdir()
    Path("sub/x").touch()
    real_open = os.open

    def swap_then_open(path, *arguments, **options):
        if not Path("sub").is_symlink():
            Path("sub").rename("moved")
            Path("sub").symlink_to(root.parent)
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(os, "open", swap_then_open)
    assert reason(files_of(Path("sub/x"))) in ("not_found", "read_failed")


def test_relative_paths_with_another_root(root, files_of):
    Path("exports").mkdir()
    Path("exports/a.csv").write_bytes(DATA)
    for path in ("a.csv", "exports/a.csv"):
        assert files_of(path, root="exports")[0].metadata["artifact"]["sha256"] == HASH
    assert reason(files_of("out.csv", root="exports")) == "outside_root"


def test_the_other_reasons(files_of):
    os.mkfifo("pipe")
    Path("loop").symlink_to("loop")
    assert reason(files_of(Path("missing.csv"))) == "not_found"
    assert reason(files_of({"path": "a\0b"})) == "not_found"
    assert reason(files_of(Path("pipe"))) == "not_a_regular_file"
    assert reason(files_of(Path("."))) == "not_a_regular_file"
    assert reason(files_of(Path("/dev/zero"), root="/")) == "not_a_regular_file"
    assert reason(files_of("out.csv", max_bytes=len(DATA) - 1)) == "too_large"
    assert reason(files_of(DATA, max_bytes=1)) == "too_large"
    assert reason(files_of(Path("loop/x"))) == "read_failed"
    assert reason(files_of(Path("out.csv"), root=None)) == "path_reading_disabled"
    assert files_of("out.csv", max_bytes=len(DATA))[0].type == "artifact"


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux's /proc")
def test_a_file_that_turns_out_longer_than_it_said(files_of):
    assert reason(files_of(Path("/proc/self/maps"), root="/proc", max_bytes=100)) == "too_large"
