import subprocess
import sys

import pytest

from support.command import write_rows

# An import that turns an interrupt into another error, as compiled modules do.
PROGRAM = """
import os, signal, sys, time

class Interrupter:
    def find_spec(self, name, *_):
        if name == {module!r}:
            try:
                os.kill(os.getpid(), signal.{signal})
                time.sleep(0.05)
            except KeyboardInterrupt:
                raise ImportError("cut short") from None

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupter())
from sparsegen.cli.app import main
main()
"""


@pytest.mark.parametrize(
    ("module", "signal"), [("typer", "SIGINT"), ("msgspec", "SIGINT"), ("torch", "SIGTERM")]
)
def test_an_interrupt_during_imports_gives_no_traceback(tiny, tmp_path, module, signal):
    source = write_rows(tmp_path / "in.jsonl", *[{"prompt": "a", "max_tokens": 500}] * 999)
    program = PROGRAM.format(module=module, signal=signal)
    command = [sys.executable, "-c", program, "run", source, "-m", tiny("llama")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (130, False)
