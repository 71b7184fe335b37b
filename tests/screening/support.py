from retinue import Screen
from retinue.testing import ScriptedModel


def by_word(text):
    """Its reason quotes the text, as a careless check's would."""
    for word, verdict in {"BLOCK": Screen.block, "ASK": Screen.ask, "FLAG": Screen.flag}.items():
        if word in text:
            return verdict(f"It says {text}")
    return None


class Recorder:
    def __init__(self, check=by_word):
        self.seen, self.check = [], check

    def __call__(self, text, tool):
        self.seen.append((tool, text))
        return self.check(text)


def agreeable(**options):
    return ScriptedModel(lambda _: "Done", **options)


def shown_to(model):
    return repr(model.prompts)
