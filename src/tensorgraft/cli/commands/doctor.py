"""The command that describes this machine and tests the kernels on it."""

from dataclasses import asdict

import typer

from tensorgraft.cli import options as o
from tensorgraft.cli.terminal import show, working
from tensorgraft.errors import DeviceError
from tensorgraft.summary import printable, table


def doctor(device: o.Device = "auto", as_json: o.Json = False) -> None:
    """Describe the GPU, driver and libraries for a bug report, and run a short self-test."""
    from tensorgraft.runtime import machine
    from tensorgraft.runtime.device import choose, resolve

    facts = machine.describe()
    try:
        facts["device=auto"] = "{}. {}".format(*choose())
    except DeviceError as error:
        facts["device=auto"] = f"an error. {error}"
    if not as_json:  # now, in case the self-test crashes
        print(table(list(facts.items())), end="\n\n", flush=True)

    from tensorgraft.compiler.self_test import Outcome, self_test

    try:
        place = resolve(device)
        device = str(place)
        with working("Testing"):
            outcomes = list(self_test(place))
    except DeviceError as error:
        outcomes = [Outcome("any", False, str(error))]
    lines = [f"Self-test on {device}"]
    for each in outcomes:
        lines += f"{each.precision}  {'passed' if each.passed else 'FAILED'}  {each.detail}".splitlines()
    fields = {"machine": facts, "device": device, "self_test": list(map(asdict, outcomes))}
    show("\n".join(map(printable, lines)), fields, as_json=as_json)
    if not all(each.passed for each in outcomes):
        raise typer.Exit(1)
