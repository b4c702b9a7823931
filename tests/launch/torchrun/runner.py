"""Runs torchrun once for each case in the JSON on standard input, and prints its parser's options.

Importing torch takes seconds, so each case is a fork of this process.
"""

import json
import os
import sys
import traceback
from collections.abc import Iterator
from typing import NoReturn

CLEAN_ENVIRONMENT = dict(os.environ)

from torch.distributed import argparse_util, run  # noqa: E402


def options() -> Iterator[dict]:
    actions = [it for it in run.get_args_parser()._actions if it.option_strings]
    for action in actions:
        if action.dest == "help":
            continue
        flag = next(it for it in action.option_strings if it.startswith("--"))
        others = [it for other in actions if other is not action for it in other.option_strings]
        starts = (flag[:end] for end in range(3, len(flag) + 1))
        has_variable = isinstance(action, (argparse_util.env, argparse_util.check_env))
        yield {
            "flag": flag,
            "other_spelling": next((it for it in action.option_strings if it != flag), flag),
            "abbreviation": next(s for s in starts if not any(it.startswith(s) for it in others)),
            "variable": f"PET_{action.dest.upper()}" if has_variable else None,
            "takes_value": action.nargs != 0,
        }


def become_torchrun(case: dict) -> NoReturn:
    os.chdir(case["folder"])
    os.environ.clear()
    os.environ.update(CLEAN_ENVIRONMENT | dict(case["variables"]))
    for descriptor, name in (1, "stdout"), (2, "stderr"):
        os.dup2(os.open(f"../{name}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    status = 0
    try:
        run.main(case["words"])
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


cases = json.load(sys.stdin)
children = [os.fork() or become_torchrun(case) for case in cases]
for case, child in zip(cases, children, strict=True):
    if os.waitpid(child, 0)[1]:
        with open(f"{case['folder']}/../stderr") as errors:
            sys.exit(f"torchrun {case['words']} failed:\n{errors.read()}")
for option in options():
    print(json.dumps(option))
