"""Check what a user installs: the distributions' contents, and the command line far from the checkout."""

import os
import subprocess
import sys
import tarfile
import tempfile
import venv
import zipfile
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

CHECKOUT = Path(__file__).resolve().parents[1]
MODEL = """
<ir_version: 8, opset_import: ["": 17]>
tiny (float[batch, 3, 16, 16] x) => (float[batch, 8, 1, 1] y) {
    features = Conv(x, weight)
    positive = Relu(features)
    y = GlobalAveragePool(positive)
}
"""


def run(*command: str | Path, status: int = 0) -> str:
    """What it wrote to standard error."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == status, f"{command} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stderr


def build_wheel() -> Path:
    run(sys.executable, "-m", "build", "--outdir", "dist", CHECKOUT)
    (wheel,), (sdist,) = Path("dist").glob("*.whl"), Path("dist").glob("*.tar.gz")
    source = CHECKOUT / "src"
    tactics = [path.relative_to(source).as_posix() for path in source.glob("**/tactics/*.json")]
    assert tactics, "There is no tactic table."
    with zipfile.ZipFile(wheel) as zipped, tarfile.open(sdist) as tarred:
        for path, names in ((wheel, zipped.namelist()), (sdist, tarred.getnames())):
            for wanted in ("tensorgraft/py.typed", *tactics):
                assert any(name.endswith(wanted) for name in names), f"{path.name} lacks {wanted}."
    return wheel


def check_commands(tensorgraft: Path) -> None:
    rng = np.random.default_rng(0)
    model = onnx.parser.parse_model(MODEL)
    model.graph.initializer.append(numpy_helper.from_array(rng.standard_normal((8, 3, 3, 3), "f"), "weight"))
    onnx.save(model, "model.onnx")
    np.save("x.npy", x := rng.standard_normal((64, 3, 16, 16), "f"))
    (expected,) = ReferenceEvaluator(model).run(None, {"x": x})

    run(
        tensorgraft, "build", "model.onnx", "--calibration", "x.npy", "--precision", "int8", "-o", "model.tge"
    )
    run(tensorgraft, "run", "model.tge", "x.npy", "-o", "y.npy")
    np.testing.assert_allclose(np.load("y.npy"), expected, rtol=0.05)
    run(tensorgraft, "inspect", "model.tge", "--html", "page.html")
    for made in ("model.tge", "y.npy", "page.html"):
        Path(made).unlink()

    message = run(tensorgraft, "build", "model.onnx", "--device", "cuda", "-o", "model.tge", status=1)
    assert "'cuda' extra" in message and len(message.strip().splitlines()) == 1, message
    assert not Path("model.tge").exists()


def main() -> None:
    wheel = build_wheel()
    venv.create("venv", with_pip=True)
    scripts = Path("venv/bin")
    for source in (wheel, f"git+{CHECKOUT.as_uri()}"):
        run(scripts / "pip", "install", source)
        check_commands(scripts / "tensorgraft")
        run(scripts / "pip", "uninstall", "--yes", "tensorgraft")
        print(f"Installed from {source}, it builds and runs.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
