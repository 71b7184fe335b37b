from retinue import Planner, Role, Template
from retinue.coordinator.runtime import driver_of
from retinue.learning.evidence import Evidence, Subject, Trial
from retinue.monitoring import give_feedback, stats
from retinue.roles.planning.learned import subject_of
from retinue.testing import ScriptedModel

WAYS = subject_of("lead", [Template("a", description="Answers.", result="a")])


def pick(name):
    return {"choice": {"action": name, "variables": {}}}


def answers_by_template(*names, learn=True, **options):
    """Its output is the name of the template that it followed. The model picks the first."""
    templates = [Template(name, description="Answers.", result=name) for name in names]
    lead = Role("lead", model=ScriptedModel(lambda _: pick(names[0])), learn=learn)
    return Planner(lead, templates=templates, **options)


def scored(team, runtime, score, count, task="Help.", **options):
    """The outputs of so many runs, each of which is given the score of its output."""
    outputs = []
    for _ in range(count):
        run = team.run(task, runtime=runtime, **options)
        give_feedback(runtime, run.id, score(run.output))
        outputs.append(run.output)
    return outputs


def learned(runtime, kind):
    return [each for each in stats(runtime, last=1).learned if each.kind == kind]


def trials(runtime, kind, tenant=""):
    """Those of every subject of one kind."""

    async def read(store):
        evidence, found = Evidence(store, tenant), []
        for topic in await store.topics(evidence.space):
            if topic.startswith(f"{kind}/"):
                found += await evidence.trials(Subject(*topic.split("/", 1)))
        return found

    return driver_of(runtime).with_store(read)


def teach(runtime, subject, outcomes, tenant=""):
    """Stores pairs of an option and its outcome, each as a run of its own."""
    made = [Trial(f"taught {n}", *each) for n, each in enumerate(outcomes)]
    driver_of(runtime).with_store(
        lambda store: Evidence(store, tenant).add(Subject(*subject), made), create=True
    )
