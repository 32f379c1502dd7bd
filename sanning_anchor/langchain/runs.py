"""The runs that a handler has open, and the records that their steps become."""

from uuid import UUID
from weakref import WeakKeyDictionary

from sanning_anchor._support.redaction import describe
from sanning_anchor.capture.collector import PutOff
from sanning_anchor.capture.snapshot import Snapshots
from sanning_anchor.formats.steps import PREFIX, RunStatus
from sanning_anchor.langchain import promoted
from sanning_anchor.langchain.declared_files import files_in
from sanning_anchor.langchain.files import FileReader, FileRecord
from sanning_anchor.langchain.promoted import Fields, known, mapping, text
from sanning_anchor.recorder.outcome import Content, Outcome
from sanning_anchor.recorder.pipeline import Pipeline
from sanning_anchor.recorder.run_chain import RunChain

_MODEL_STARTS = ("chat_model_start", "llm_start")
_QUICK_TO_PARSE = 2**16


class _Run:
    __slots__ = ("chain", "ending", "open", "paused", "root", "snapshots", "step_ids")

    def __init__(self, chain: RunChain) -> None:
        self.chain = chain
        self.snapshots = Snapshots()
        self.root: Fields = {}
        self.step_ids: list[object] = []
        self.open = 0
        self.paused = False
        self.ending: tuple[RunStatus, str | None] | None = None


class Step:
    """What every record of one step repeats."""

    __slots__ = ("gen_ai", "id", "is_root", "linkage", "open", "run", "tool_call_id")

    def __init__(self, run: _Run, step_id: str, parent_id: str | None, gen_ai: Fields) -> None:
        self.run = run
        self.id = step_id
        self.is_root = not run.root
        self.linkage: Fields = {"run_id": step_id, "parent_run_id": parent_id}
        self.gen_ai = gen_ai
        self.tool_call_id: str | None = None
        self.open = 0


def _lineage(error: BaseException) -> set[str]:
    return {
        kind.__name__ for kind in type(error).__mro__ if kind.__module__.startswith("langgraph")
    }


class Runs:
    """One handler's state in one process."""

    def __init__(
        self,
        pipeline: Pipeline,
        files: FileReader,
        record_names: bool,
        agent_version: str | None,
        case_id: str | None,
    ) -> None:
        self.pipeline = pipeline
        self.results: list[Outcome] = []
        self.put_off = PutOff()
        self.steps: dict[object, Step] = {}
        """Ended steps stay until their run is over, as a child may start after its parent's end."""
        self._roots: WeakKeyDictionary[object, Step] = WeakKeyDictionary()
        """While LangChain holds a root's id it may yet report an error, even after the end."""
        self._case_id = case_id
        self._files = files
        self._record_names = record_names
        self._gen_ai: Fields = {"agent": {"version": agent_version}} if agent_version else {}

    def _step(self, event: str, run_id: object, parent_run_id: object) -> Step:
        """A step whose parent this handler never met is a root."""
        step = self.steps.get(run_id)
        if step is not None:
            return step
        parent = self.steps.get(parent_run_id)
        step_id = str(run_id)
        if parent is not None:
            step = Step(parent.run, step_id, parent.id, self._gen_ai)
        elif event.endswith("_error") and run_id in self._roots:
            return self._roots[run_id]
        else:
            run = _Run(self.pipeline.open_run(step_id, self._case_id, None, self.results))
            step = Step(
                run, step_id, None if parent_run_id is None else str(parent_run_id), self._gen_ai
            )
            run.root = dict(step.linkage)
            if isinstance(run_id, UUID):
                self._roots[run_id] = step
        step.run.step_ids.append(run_id)
        self.steps[run_id] = step
        return step

    def _describe(self, step: Step, event: str, given: Fields) -> None:
        serialized = mapping(given["serialized"])
        name = None
        if self._record_names:
            name = text(
                given.get("name") or serialized.get("name") or promoted.class_of(serialized)
            )
            if name:
                step.linkage["name"] = name
        if thread_id := promoted.thread_id(mapping(given.get("metadata"))):
            step.linkage["thread_id"] = thread_id
            if step.is_root:
                step.run.root["thread_id"] = thread_id
        if event in _MODEL_STARTS:
            step.linkage |= known(client=promoted.class_of(serialized))
            step.gen_ai = self._gen_ai | promoted.model_request(given)
        elif event == "tool_start":
            step.tool_call_id = given.get("tool_call_id")
            tool_name = name and (text(serialized.get("name")) or name)
            tool = known(name=tool_name, call=known(id=text(step.tool_call_id)))
            step.gen_ai = self._gen_ai | known(tool=tool)

    @staticmethod
    def _metadata(linkage: Fields, gen_ai: Fields) -> Fields:
        metadata = {"run": linkage.copy(), "otel": promoted.otel()}
        if gen_ai:
            metadata["gen_ai"] = gen_ai
        return metadata

    def may_read_files(self, event: str, given: Fields) -> bool:
        if event != "tool_end":
            return False
        try:
            result = given["outputs"]
            said = getattr(result, "content", result)
            is_long = isinstance(said, str) and len(said) > _QUICK_TO_PARSE
            return is_long or any(files_in(result, None))
        except Exception:
            return True

    def record(self, event: str, given: Fields) -> list[Outcome]:
        """Returns the outcomes that it added. Never raises: a fault of its own is a gap."""
        try:
            step = self._step(event, given.pop("run_id"), given.pop("parent_run_id", None))
            if event.endswith("_start"):
                return self._start(step, event, given)
            # An agent's action ends nothing, unless it is all that is known of its run.
            ends = not event.startswith("agent_") or (step.is_root and not step.open)
            return self._continue(step, event, given, ends)
        except Exception as error:
            outcome = self.pipeline.report_gap(
                PREFIX + event, self._case_id, f"the callback failed: {describe(error)}"
            )
            self.results.append(outcome)
            return [outcome]

    def _start(self, step: Step, event: str, given: Fields) -> list[Outcome]:
        run = step.run
        content: Content | Exception
        try:
            self._describe(step, event, given)
            content = Content.of(run.snapshots.take(given))
        except Exception as error:
            content = error
        metadata = self._metadata(step.linkage, step.gen_ai)
        with run.chain.lock:
            step.open += 1
            run.open += 1
            return [run.chain.add(PREFIX + event, content, metadata)]

    def _continue(self, step: Step, event: str, given: Fields, ends: bool) -> list[Outcome]:
        run = step.run
        error: BaseException | None = given.get("error")
        metadata = self._metadata(step.linkage, step.gen_ai)
        files: list[FileRecord | Exception] = []
        content: Content | Exception
        try:
            if error is not None:
                given = self._with_error(run, event, given, error)
            elif event == "llm_end":
                gen_ai, openai = promoted.model_response(given["outputs"])
                metadata |= known(gen_ai=step.gen_ai | gen_ai, openai=openai)
            elif event == "tool_end":
                # First, so that the snapshot knows which bytes are files.
                files = self._read_files(step, given["outputs"])
            content = Content.of(run.snapshots.take(given))
        except Exception as failure:
            content = failure
        with run.chain.lock:
            outcomes = [run.chain.add(PREFIX + event, content, metadata)]
            outcomes += (self._add_file(step, file) for file in files)
            if ends:
                outcomes += self._finish(step, error)
            return outcomes

    def _with_error(self, run: _Run, event: str, given: Fields, error: BaseException) -> Fields:
        described = run.snapshots.describe_error(error, from_model=event == "llm_error")
        lineage = _lineage(error)
        if "GraphBubbleUp" in lineage:
            described["control_flow"] = True
        if "GraphInterrupt" in lineage:
            run.paused = True
        return {**given, "error": described}

    def _read_files(self, step: Step, result: object) -> list[FileRecord | Exception]:
        files: list[FileRecord | Exception] = []
        try:
            files += self._files.records(files_in(result, step.tool_call_id), step.run.snapshots)
        except Exception as error:
            files.append(error)
        return files

    def _add_file(self, step: Step, file: FileRecord | Exception) -> Outcome:
        metadata = self._metadata(step.linkage, step.gen_ai)
        if isinstance(file, Exception):
            return step.run.chain.add(PREFIX + "artifact", file, metadata)
        metadata["artifact"] = file.artifact
        return step.run.chain.add(file.event_type, file.content, metadata)

    def _finish(self, step: Step, error: BaseException | None) -> list[Outcome]:
        """A run closes when its root and all its children have ended."""
        run = step.run
        if step.open:
            step.open -= 1
            run.open -= 1
        if step.is_root:
            run.ending = _ending(error, run.paused)
        if run.open or run.ending is None:
            return []
        for step_id in run.step_ids:
            self.steps.pop(step_id, None)
        run.step_ids.clear()
        return self._close(run)

    def _close(self, run: _Run) -> list[Outcome]:
        if run.chain.closed:
            return []
        status, reason = run.ending or ("unknown", "interrupted" if run.paused else None)
        return [
            run.chain.close(
                PREFIX + "run_closed", status, reason, self._metadata(run.root, self._gen_ai)
            )
        ]

    def set_paused(self, run_id: object, paused: bool) -> None:
        if step := self.steps.get(run_id):
            step.run.paused = paused

    def abandon(self, run_id: object, error: BaseException) -> None:
        """A step whose start was refused never runs, so no end will come."""
        if step := self.steps.get(run_id):
            with step.run.chain.lock:
                self._finish(step, error)

    def close_all(self) -> None:
        self.put_off.catch_up()
        for run in dict.fromkeys(step.run for step in list(self.steps.values())):
            with run.chain.lock:
                # Its first record may be in the making, on another thread.
                if run.open or run.ending:
                    self._close(run)


def _ending(error: BaseException | None, paused: bool) -> tuple[RunStatus, str | None]:
    if error is None:
        return ("unknown", "interrupted") if paused else ("completed", None)
    lineage = _lineage(error)
    if "GraphInterrupt" in lineage:
        return "unknown", "interrupted"
    if "ParentCommand" in lineage:
        return "completed", None
    return "unknown" if "GraphBubbleUp" in lineage else "failed", text(type(error).__name__)
