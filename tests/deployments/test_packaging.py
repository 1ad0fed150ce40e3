import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
ONLY_FOR_THE_BUILD = {".c", ".h", ".so", ".pyc"}


def files_in(folder, base):
    files = (file for file in folder.rglob("[!.]*") if file.is_file() and file.suffix not in ONLY_FOR_THE_BUILD)
    return {file.relative_to(base) for file in files}


def test_a_wheel_gets_every_module_and_data_file(tmp_path):
    """An editable install finds one that a wheel lacks, so no other test would notice."""
    command = [sys.executable, "setup.py", "--quiet", "build_py", "--build-lib", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    own = files_in(ROOT / "app/raysponse", ROOT / "app/raysponse")
    beside = files_in(ROOT / "deployments", ROOT) | files_in(ROOT / "configs", ROOT)
    assert files_in(tmp_path, tmp_path / "raysponse") == own | beside
