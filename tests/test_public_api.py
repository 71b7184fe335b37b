"""What has been released keeps working: each line of `public_api.txt` must still hold.

Additions pass. To pin them at a release: python -m tests.test_public_api
"""

import inspect
import sys
from importlib import import_module, metadata
from pathlib import Path
from typing import get_args
from unittest.mock import patch

import pytest
import typer

from retinue import role
from retinue.service import Service
from tests.support import surface

SNAPSHOT = Path(__file__).with_name("public_api.txt")

EXPORTS = {
    "retinue": """
        Account BoardError Breaker Budget Cause ConfigError Context ContextRef Cost Effect Exits
        Expect Failed FanOut File HttpTools Knowledge Limits McpTools Memory Message Model OnError
        Partial Peers Pipeline Placement Planner Preview Price Rate RetinueError Role Run
        RunIncomplete Runtime Status StoreError Supervisor Team Template Tool ToolError ask_user
        events role tool Compensation Fact Failure Handover Passage Pending RunSummary Stream
        Exchange Gateway Quality Reduce Transcript Verdict NearCopies Relation Requires Screen
    """,
    "retinue.events": "Charge Event FannedOut ItemDone Outage Started Token ToolUsed",
    "retinue.testing": "Answer ModelError Prompt ScriptedModel call_tool",
    "retinue.evaluation": "Case Diff Evaluation Score Trial diff evaluate read_cases replay",
    "retinue.topology": "Step Topology",
    "retinue.monitoring": """
        Alert Breach Feedback Monitor Stats Threshold Tracing feedback_on give_feedback metrics
        stats tracing_from_environment
    """,
    "retinue.service": "Client Intake Lane Rollout Service",
}

# Users are given these, so their constructors are ours to change.
NOT_MADE_BY_USERS = {
    "Compensation",
    "Context",
    "Diff",
    "Evaluation",
    "Exchange",
    "Fact",
    "Failure",
    "Handover",
    "Passage",
    "Pending",
    "Preview",
    "Relation",
    "Run",
    "RunSummary",
    "Score",
    "Stats",
    "Transcript",
    "Step",
    "Stream",
    "Trial",
    "Verdict",
}

# Types that users are handed, by the member that hands them over. The labels are this file's.
HANDED = {
    "Context.board": "BoardAccess",
    "Context.facts": "Facts",
    "Context.knowledge": "RoleKnowledge",
    "Context.relations": "Relations",
    "Stats.learned": "Learned",
    "Stats.funnel": "Funnel",
    "Facts.all": "Fact",
    "Knowledge.search": "Passage",
    "Team.stream": "Stream",
    "Runtime.runs": "RunSummary",
    "Run.pending": "Pending",
    "Run.handover": "Handover",
    "Run.compensations": "Compensation",
    "Run.board": "BoardView",
    "BoardView.reads": "Read",
    "BoardView.writes": "Entry",
    "Preview.budget": "Allowance",
    "Preview.fan_outs": "Verdict",
    "Preview.one_role": "OneRole",
    "Preview.roles": "RoleRow",
    "Preview.team": "Node",
    "Preview.usd": "Range",
    "Preview.worst_request": "WorstRequest",
    "Verdict.options": "Option",
    "Charge.usage": "Usage",
    "Answer.tool_calls": "ToolCall",
    "Prompt.tools": "ToolSpec",
    "Prompt.turns": "UserTurn Answer ToolResult",
    "Diff.fields": "Difference",
    "Diff.partings": "Parting",
    "Evaluation.comparisons": "Comparison",
    "Evaluation.forecast": "Forecast",
    "Evaluation.scores": "Score",
    "Evaluation.trials": "Trial",
    "Comparison.accuracy": "Interval",
    "Forecast.usd": "Span",
    "Trial.trajectory": "Trajectory",
    "Stats.figures": "Figure",
    "Stats.worsening": "Decline",
}


def library():
    things = {
        f"{module}.{name}": getattr(import_module(module), name)
        for module, names in EXPORTS.items()
        for name in names.split()
    }
    classes = {path.split(".")[-1]: each for path, each in things.items() if inspect.isclass(each)}
    exported = list(classes.values())
    for path, thing in things.items():
        if inspect.isclass(thing):
            is_made = path.split(".")[-1] not in NOT_MADE_BY_USERS
            yield from surface.describe_class(path, thing, exported, is_made_by_users=is_made)
        elif inspect.isfunction(thing):
            yield path, surface.describe_function(thing)
        else:
            yield path, "object"
            yield from ((f"{path} includes {each.__name__}", "yes") for each in get_args(thing))
    for route, labels in HANDED.items():
        owner, member = route.split(".")
        kinds = surface.handed_by(classes[owner], member)
        assert len(kinds) >= len(labels.split()), f"{route} is not annotated with {labels}."
        for label, kind in zip(labels.split(), kinds, strict=False):
            if classes.setdefault(label, kind) is kind and f"retinue.testing.{label}" not in things:
                yield from surface.describe_class(label, kind, exported, is_made_by_users=False)


def the_command():
    """What the installed script would run."""
    (script,) = metadata.distribution("retinue").entry_points.select(group="console_scripts")
    with patch.object(typer.Typer, "__call__", autospec=True) as call, patch("signal.signal"):
        script.load()()
    return typer.main.get_command(call.call_args.args[0])


def command_line(command, path="$ retinue"):
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    spellings = {each: [*each.opts, *each.secondary_opts] for each in command.params}
    spellings |= {each: [f"<{place}>"] for place, each in enumerate(arguments, 1)}
    required = [names[0] for each, names in spellings.items() if each.required]
    yield path, f"command, needs {' '.join(required) or 'nothing'}"
    for each, names in spellings.items():
        kind = "flag" if getattr(each, "is_flag", False) else "value"
        many = ", many" * (each.multiple or each.nargs == -1)
        text = f"{kind}{many}, default {surface.source_of(each.default)}"
        for name in names:
            yield f"{path} {name}", text
    for name, each in sorted(getattr(command, "commands", {}).items()):
        yield from command_line(each, f"{path} {name}")


def http():
    service = Service(role(lambda task: task, name="echo"))
    document = service.app(ray=None, store=":memory:").openapi()
    for path, operations in sorted(document["paths"].items()):
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            yield route, operation["operationId"]
            for each in operation.get("parameters", ()):
                need = "required" if each.get("required") else "optional"
                yield f"{route} {each['in']} {each['name']}", need
    for name, schema in document["components"]["schemas"].items():
        yield f"schema {name}", "yes"
        for field in schema.get("properties", ()):
            need = "required" if field in schema.get("required", ()) else "optional"
            yield f"schema {name}.{field}", need
        for value in schema.get("enum", ()):
            yield f"schema {name} {value}", "choice"


def current():
    return dict([*library(), *command_line(the_command()), *http()])


def released():
    return dict(line.split(": ", 1) for line in SNAPSHOT.read_text(encoding="utf-8").splitlines())


def broken(old, new):
    return [
        f"{name}: was {text}, is {new.get(name, 'gone')}"
        for name, text in old.items()
        if not surface.still_holds(text, new.get(name))
    ]


@pytest.mark.parametrize("module", EXPORTS)
def test_a_new_export_is_deliberate(module):
    assert sorted(import_module(module).__all__) == sorted(EXPORTS[module].split())


def test_all_that_was_released_still_holds():
    faults = broken(released(), current())
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    ("new", "holds"),
    [
        ("def(a, b=1, *, c=None)", True),
        ("def(a, b=1, d=2, *, e=3, c=None, **more)", True),
        ("def(a, b=1, *, c=None, d)", False),
        ("def(a, d=2, b=1, *, c=None)", False),
        ("def(a, b=2, *, c=None)", False),
        ("def(a, *, b=1, c=None)", False),
        ("def(a, /, b=1, *, c=None)", False),
        ("def(z, b=1, *, c=None)", False),
        ("def(a, b=1)", False),
        ("async def(a, b=1, *, c=None)", False),
        ("attribute", False),
        (None, False),
    ],
)
def test_additions_pass_and_changes_fail(new, holds):
    assert surface.still_holds("def(a, b=1, *, c=None)", new) is holds


if __name__ == "__main__":
    now = current()
    if SNAPSHOT.exists() and (faults := broken(released(), now)):
        sys.exit("\n".join(faults))
    SNAPSHOT.write_text("".join(f"{name}: {text}\n" for name, text in now.items()), "utf-8")
