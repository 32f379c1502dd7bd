"""LangGraph's pauses and hand-overs, and what a person decided at a pause."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from sanning_anchor.capture.fields import Fields, known, mapping, text
from sanning_anchor.capture.flow import Flow
from sanning_anchor.langchain.callers import callers_variable

_DECISIONS = {
    "approve": "approved",
    "edit": "edited",
    "reject": "rejected",
    "respond": "responded",
}
_WRITES_OF_AN_UNFINISHED_TASK = ("__interrupt__", "__resume__", "__error__")


def flow_of(error: BaseException) -> Flow | None:
    errors = sys.modules.get("langgraph.errors")
    if errors is None or not isinstance(error, errors.GraphBubbleUp):
        return None
    carried: Any = error.args[0] if error.args else None
    if isinstance(error, errors.GraphInterrupt):
        ids = (text(getattr(each, "id", None)) for each in carried or ())
        return Flow("paused", pause_ids=tuple(filter(None, ids)), carried=carried or None)
    if isinstance(error, errors.ParentCommand):
        targets = carried.goto if isinstance(carried.goto, list | tuple) else [carried.goto]
        names = (text(getattr(target, "node", target)) for target in targets)
        target = text(", ".join(dict.fromkeys(filter(None, names))))
        return Flow("handover", target, carried=carried)
    return Flow("other")


def _graph_config() -> Any:
    """The config of the graph that is calling back, or None."""
    return callers_variable("langgraph.pregel.main", "config")


def with_thread_id(metadata: Mapping[str, Any], inherited: object) -> Mapping[str, Any]:
    """Adds the thread of the parent or graph. An old LangGraph leaves out one that is a UUID."""
    if "thread_id" in metadata:
        return metadata
    config = mapping(_graph_config())
    thread = mapping(config.get("configurable")).get("thread_id", inherited)
    return {**metadata, "thread_id": thread}


def ask_for_pauses(handler: object) -> None:
    """Has the graph that is starting report its pauses to `handler`.

    A graph tells only the handlers in its config. Some versions leave that of `recording()`
    out if the call names callbacks of its own.
    """
    if config := _graph_config():
        callbacks = config.get("callbacks") or []
        if isinstance(callbacks, list) and handler not in callbacks:
            config["callbacks"] = [*callbacks, handler]


class Pause(NamedTuple):
    """An interrupt that a resumed graph was waiting at."""

    id: str
    task_id: str
    request: Any
    """What was put to the person."""
    answer: Any
    """None if this resume does not answer it, and in a subgraph, whose parent has the answer."""


def pauses_being_resumed() -> list[Pause]:
    """Reads them from the graph that is calling `on_resume`.

    No callback is told which interrupt an answer belongs to, but the graph's loop knows.
    """
    loop = callers_variable("langgraph.pregel.main", "loop")
    writes = getattr(loop, "checkpoint_pending_writes", [])
    return list(_pauses_in(writes, getattr(getattr(loop, "input", None), "resume", None)))


def _pauses_in(writes: list[tuple[str, str, Any]], resume: object) -> Iterator[Pause]:
    finished = {task for task, channel, _ in writes if channel not in _WRITES_OF_AN_UNFINISHED_TASK}
    waiting = [
        (task, interrupt)
        for task, channel, interrupts in writes
        if channel == "__interrupt__" and task not in finished
        for interrupt in (interrupts if isinstance(interrupts, list | tuple) else [interrupts])
    ]
    # An answer is either keyed by its interrupt's id, or is for the only one there is.
    unkeyed = resume if len(waiting) == 1 else None
    for task, interrupt in waiting:
        answer = mapping(resume).get(interrupt.id, unkeyed)
        yield Pause(interrupt.id, task, interrupt.value, answer)


def decisions_at(pause: Pause, state: object) -> list[Fields]:
    """What was decided, if `HumanInTheLoopMiddleware` asked. `state` is its node's input."""
    request, answer = mapping(pause.request), mapping(pause.answer)
    if request.get("type") == "tool_approval":
        decided = [(request, request.get("tool_call_id"), answer)]
    else:
        actions, answers = request.get("action_requests"), answer.get("decisions")
        if not (isinstance(actions, list) and isinstance(answers, list | tuple)):
            return []
        if len(actions) != len(answers):
            return []
        actions = [mapping(action) for action in actions]
        decided = list(zip(actions, _call_ids(actions, state), answers, strict=True))
    return [
        known(decision=decision, tool=text(action.get("name")), call_id=text(call_id))
        for action, call_id, said in decided
        if (decision := _DECISIONS.get(text(mapping(said).get("type")) or ""))
    ]


def _call_ids(actions: list[Mapping[str, Any]], state: object) -> Iterator[object]:
    """The actions are some of the calls in the model's last message, in the same order."""
    messages = mapping(state).get("messages") or getattr(state, "messages", ())
    replies = (each for each in reversed(messages) if getattr(each, "type", None) == "ai")
    calls = iter(getattr(next(replies, None), "tool_calls", ()))
    for action in actions:
        asked = action.get("name"), action.get("args")
        yield next((call["id"] for call in calls if (call["name"], call["args"]) == asked), None)


class Review:
    """The answers of a resumed run, until the nodes that asked have accepted them.

    A decision is signed only then, since the middleware refuses one that it does not allow.
    """

    def __init__(self) -> None:
        self._answered: dict[str, Pause] = {}
        """By interrupt id."""
        self._asked_by: dict[str, tuple[object, list[Fields]]] = {}
        """By interrupt id: the node that asks again, and the decisions that it will get."""

    def resume(self, pauses: list[Pause]) -> None:
        """An interrupt in a subgraph waits in a task of each graph above it. The innermost asks."""
        for pause in pauses:
            if pause.answer is not None:
                self._answered[pause.id] = pause
            elif outer := self._answered.get(pause.id):
                self._answered[pause.id] = outer._replace(task_id=pause.task_id)

    def node_started(self, node: object, metadata: Mapping[str, Any], state: object) -> None:
        task_id = str(metadata.get("langgraph_checkpoint_ns")).rpartition(":")[2]
        for pause in list(self._answered.values()):
            if pause.task_id == task_id:
                self._asked_by[pause.id] = node, decisions_at(pause, state)

    def take_accepted(self, node: object, call_id: str | None) -> list[Fields]:
        """The decisions of a node that has just ended, or on a call whose tool now starts."""
        accepted = []
        for pause_id, (asker, decisions) in list(self._asked_by.items()):
            calls = [decision.get("call_id") for decision in decisions]
            if (asker is node or (call_id and call_id in calls)) and self._asked_by.pop(
                pause_id, None
            ):
                self._answered.pop(pause_id, None)
                accepted += decisions
        return accepted
