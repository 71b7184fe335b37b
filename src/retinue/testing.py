"""Test a team with no network: `Runtime(models={"reader": ScriptedModel([...])})`."""

from retinue.models.scripted import ScriptedModel, call_tool
from retinue.protocol.chat import Answer, Prompt
from retinue.protocol.errors import ModelError

__all__ = ["Answer", "ModelError", "Prompt", "ScriptedModel", "call_tool"]
