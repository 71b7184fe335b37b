"""Runs a team on cases, compares teams and runs, and replays a stored run offline."""

from retinue.evaluation.case_files import read_cases
from retinue.evaluation.cases import Case
from retinue.evaluation.diffing import Diff, diff
from retinue.evaluation.evaluator import evaluate
from retinue.evaluation.replaying import replay
from retinue.evaluation.results import Evaluation

__all__ = ["Case", "Diff", "Evaluation", "diff", "evaluate", "read_cases", "replay"]
