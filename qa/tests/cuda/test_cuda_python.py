"""Which CUPTI a program in a Python environment gets."""

import json
import shutil

import pytest

from harness import TOOL, compile_c, cuda, run
from harness.cuda import wait_for_threads

# It uses CUDA first, and then loads a library, as `import torch` does.
IMPORTS_LATE = "import ctypes, sys; ctypes.CDLL('libcuda.so.1').cuInit(0); ctypes.CDLL(sys.argv[1])"


def environment(directory):
    """Makes a virtual environment, and gives its directory of packages."""
    run("/usr/bin/python3", "-m", "venv", "--without-pip", directory)
    return next(directory.glob("lib/python*/site-packages"))


def install(library, directory):
    directory.mkdir(parents=True, exist_ok=True)
    return shutil.copy(library, directory)


@pytest.mark.parametrize("way", ["active", "by path", "PYTHONPATH", "user", "conda"])
def test_the_cupti_of_nvidias_packages_is_found(agent, tmp_path, way):
    packages, python = environment(tmp_path / "env"), tmp_path / "env/bin/python"
    place, env = packages / "nvidia/cu13/lib", {"HOME": tmp_path}
    if way == "active":
        python, env["PATH"] = "python", f"{python.parent}:{agent.env['PATH']}"
    elif way == "PYTHONPATH":
        python, env["PYTHONPATH"] = "/usr/bin/python3", packages
    elif way == "user":
        python = "/usr/bin/python3"
        place = tmp_path / ".local" / place.relative_to(tmp_path / "env")
    elif way == "conda":
        (tmp_path / "env/conda-meta").mkdir()
        place = tmp_path / "env/lib"
    cupti = install(cuda.cupti_double(), place)
    env["LD_LIBRARY_PATH"] = cuda.driver_double().parent
    agent.env |= {name: str(value) for name, value in env.items()}
    work = json.dumps("on(1, launch_as, b'worker', 2, 1000)")
    assert agent.tool("trace", python, cuda.DOUBLES / "program.py", cupti, input=work).stderr == ""
    wait_for_threads(agent, {"worker": 2000})


@pytest.fixture
def late_import(agent, tmp_path):
    """The command of a program whose library needs more of CUPTI than the node's toolkit has."""
    own = install(
        cuda.cupti_double("12.9"), environment(tmp_path / "env") / "nvidia/cuda_cupti/lib"
    )
    soname = cuda.real_cupti("12.9").name
    flags = *cuda.cupti_flags("12.9"), *cuda.include_flags("12.9"), "-Ddouble_launch=older_launch"
    older = compile_c(cuda.DOUBLES / "cupti.c", *flags, name=f"cupti-older/{soname}")
    install(older, tmp_path / "toolkit/lib64")
    source = "void double_launch(long, long); void work(void) { double_launch(1, 1); }"
    linking = own, f"-Wl,-z,now,-rpath,{own.removesuffix(soname)}"
    run(
        "cc",
        "-shared",
        "-fPIC",
        "-xc",
        "-",
        "-xnone",
        *linking,
        "-o",
        tmp_path / "late.so",
        input=source,
    )
    agent.env |= {
        "CUDA_HOME": str(tmp_path / "toolkit"),
        "LD_LIBRARY_PATH": str(cuda.driver_double().parent),
    }
    return "-c", IMPORTS_LATE, tmp_path / "late.so"


@pytest.mark.parametrize("release", ["12.9"], indirect=True)
def test_a_later_import_gets_the_environments_cupti_and_not_the_nodes(agent, release, late_import):
    python = late_import[-1].parent / "env/bin/python"
    assert agent.run(TOOL, "trace", python, *late_import).stderr == ""
    cuda.wait_for_end(agent)


@pytest.mark.parametrize("release", ["12.9"], indirect=True)
def test_without_an_agent_no_cupti_is_loaded(agent, release, late_import):
    agent.halt()
    assert "no agent at" in agent.run(TOOL, "trace", "/usr/bin/python3", *late_import).stderr
