import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_a_wheel_gets_every_module(tmp_path):
    """An editable install finds one that a wheel lacks, so no other test would notice."""
    command = [sys.executable, "setup.py", "--quiet", "build_py", "--build-lib", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    built = {file.relative_to(tmp_path / "raysponse") for file in tmp_path.rglob("*.py")}
    own = {file.relative_to(ROOT / "app/raysponse") for file in ROOT.glob("app/raysponse/**/*.py")}
    beside = {
        file.relative_to(ROOT) for folder in ("deployments", "configs") for file in ROOT.glob(f"{folder}/**/*.py")
    }
    assert built == own | beside
