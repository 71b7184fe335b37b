import re

from retinue import Role, Runtime
from retinue.testing import ScriptedModel


def scripted(name, replies, **options):
    return Role(name, model=ScriptedModel(replies), **options)


def run(team, task, **options):
    with Runtime(ray=None, store=":memory:") as runtime:
        return team.run(task, runtime=runtime, **options)


def asked(prompt):
    return prompt.turns[0].text


def items_in(prompt):
    return re.findall(r'<item number="\d+">\n(.*?)\n</item>', asked(prompt), re.DOTALL)


def task_in(prompt):
    found = re.search(r"<task>\n(.*)\n</task>", asked(prompt), re.DOTALL)
    return found[1] if found else asked(prompt)


def subtask(id, worker, task="", depends_on=None, needs_input=False):
    fields = {"id": id, "worker": worker, "task": task or f"do {id}"}
    return fields | {"depends_on": depends_on, "needs_input": needs_input}


def plan(*subtasks):
    return {"subtasks": list(subtasks)}


def send(**contents):
    return {"messages": [{"to": to, "content": text} for to, text in contents.items()]}
