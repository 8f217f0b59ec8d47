import threading
import time
from contextlib import closing

from ktlite.engine.intake import Intake
from ktlite.messages import Generate
from tests.ktlite.engine.harness import Forced


def test_streams_go_on_while_a_grammar_compiles(quickest_model):
    release = threading.Event()

    def start(grammar, stop_tokens):
        assert release.wait(60)
        return Forced(grammar, stop_tokens)

    with quickest_model.running() as harness, closing(Intake(harness.engine)) as intake:
        harness.engine._grammars.start = start
        for name, grammar in {"slow": "7 8", "aborted": "7 8", "bad": "no number", "plain": None}.items():
            intake.add(Generate(id=name, prompt=[5], max_tokens=2, grammar=grammar))
        intake.abort("aborted")
        intake.add_compiled()
        harness.run()
        assert list(harness.outputs) == ["plain"]

        release.set()
        while intake.is_compiling:
            time.sleep(0.001)
            intake.add_compiled()
        harness.run()
    assert set(harness.outputs) == {"plain", "slow", "bad"}
    assert harness.tokens("slow") == [7, 8]
    assert [(output.finish, output.refused) for output in harness.outputs["bad"]] == [("error", True)]
