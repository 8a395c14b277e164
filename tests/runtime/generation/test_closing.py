import subprocess
import sys

from runtime.responder import Responder

EXIT = """
import atexit, sys
atexit.register(lambda: print(sum(p.cancelled() for p in pendings), responder.healthy))  # It runs last.
from runtime.responder import Responder
responder = Responder(sys.argv[1])
pendings = [responder.complete([n], responder.options({"ignore_eos": True})) for n in range(20)]
"""


def test_close_finishes_the_replies_under_way_and_in_line(text_package):
    responder = Responder(text_package)
    pendings = [responder.complete([n], responder.options({"ignore_eos": True, "max_tokens": 20})) for n in range(9)]
    responder.close()
    assert [len(pending.result(0).tokens) for pending in pendings] == [20] * 9


def test_exit_cancels_them(text_package):
    ran = subprocess.run([sys.executable, "-c", EXIT, text_package], capture_output=True, text=True, check=False)
    assert (ran.returncode, ran.stdout.split(), ran.stderr) == (0, ["20", "False"], "")
