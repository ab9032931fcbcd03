import ast
import importlib
import os
import shutil
import subprocess
import sys
import zipfile

import jobs

# A part may import only those in the rows below its own.
ROWS = [
    {"__init__", "__main__", "prepare", "train", "evaluate"},
    {"commands"},
    {"api"},
    {"cluster", "report"},
    {"training"},
    {"evaluation"},
    {"inference"},
    {"runs"},
    {"methods"},
    {"models"},
    {"data"},
    {"text"},
    {"runtime"},
    {"config", "formats", "seeds"},
    {"errors"},
]


def test_imports_go_one_way(pytestconfig):
    package, row = (
        pytestconfig.rootpath / "t2i_dist",
        {n: r for r, names in enumerate(ROWS) for n in names},
    )
    upward = set()
    for path in package.rglob("*.py"):
        own = path.relative_to(package).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("t2i_dist"):
                parts = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                upward |= {
                    (own, part) for part in parts if part != own and row.get(part, 0) <= row[own]
                }
    assert upward == set()


def test_the_wheel_runs_the_main_job_under_torchrun_in_an_empty_folder(pytestconfig, tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    source, root = tmp_path / "source", pytestconfig.rootpath
    for name in ("t2i_dist", "configs", "slurm"):
        shutil.copytree(root / name, source / name, symlinks=True, ignore=ignored)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(root / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", source], check=True, capture_output=True
    )
    [wheel] = source.glob("dist/*.whl")
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    shutil.rmtree(source)
    for name in (
        "mnist/README.md",
        "fonts/unifont.otf.xz",
        "cluster/profiles/a100.yaml",
        "report/page.html",
    ):
        assert (site / "t2i_dist" / name).is_file()

    (empty := tmp_path / "empty").mkdir()

    def run(*line):
        return jobs.finish(jobs.start(line, empty, PYTHONPATH=os.fspath(site)))

    assert str(site) in run(sys.executable, "-c", "import t2i_dist; print(t2i_dist.__file__)")
    output = run(*jobs.launcher("t2i_dist.train", 2), "train.steps=3")
    assert output.count("Kept 60,000 training and 10,000 test images") == 1
    assert "2 CPU ranks, ZeRO stage 1" in output
    run(
        sys.executable,
        "-m",
        "t2i_dist",
        "sample",
        "runs/diffusion",
        "--prompt",
        "7",
        "--out",
        "out",
    )
    assert (empty / "out/images/000000.png").is_file()


def test_every_benchmark_imports(pytestconfig):
    for path in (pytestconfig.rootpath / "benchmarks").glob("[a-z]*.py"):
        assert importlib.import_module(f"benchmarks.{path.stem}").__doc__
