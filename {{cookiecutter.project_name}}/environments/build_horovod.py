"""Build Horovod for the frameworks in this interpreter's environment, and install it.

    python environments/build_horovod.py [--gpu]

Horovod's last release predates today's frameworks, so a plain `pip install` fails. The few edits
that it needs are here and in each framework's horovod.toml. Gloo is always built in, MPI when it is
installed, and NCCL with --gpu. A wheel fits only what it was built against, and is cached by that.
"""

import argparse
import fcntl
import hashlib
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import tomllib
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

VERSION = "0.28.1"
SOURCE_SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
SITE_PACKAGES = Path(sysconfig.get_path("platlib"))
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]

Edit = dict[str, str]
EDITS: list[Edit] = [
    {
        "why": "Debug symbols make the build slower and the wheel many times larger.",
        "file": "CMakeLists.txt",
        "old": '"-O2" "-O3"',
        "new": '"-O2 -g" "-O3"',
    },
    {
        "why": "Horovod tries any nvcc that it finds, and fails if the compiler is too new for it.",
        "only": "cpu",
        "file": "CMakeLists.txt",
        "old": "enable_language(CUDA)",
        "new": "",
    },
]


class BuildError(Exception):
    """The message names the cause and the fix."""


@dataclass(frozen=True)
class Build:
    """Everything that decides what is in a wheel."""

    frameworks: dict[str, str]  # name -> a tag for its version and edits
    edits: list[Edit]
    mpi: str | None  # the real path of its compiler wrapper
    cuda: Path | None

    @property
    def machine(self) -> str:
        system = [sysconfig.get_config_var("SOABI"), platform.libc_ver(), platform.mac_ver()[0]]
        conda = os.environ.get("CONDA_PREFIX")  # its compiler links to its own C++ library
        return digest([VERSION, EDITS, system, conda, self.mpi, str(self.cuda)])

    def fits(self, name: str) -> bool:
        """Whether the build called `name` serves this one; it may hold more frameworks."""
        return {self.machine, *self.frameworks.values()} <= set(name.split("_"))

    @property
    def name(self) -> str:
        return "_".join([self.machine, *self.frameworks.values()])


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:10]


def describe_build(gpu: bool) -> Build:
    frameworks, edits = {}, list(EDITS)
    for path in sorted(Path(__file__).parent.glob("*/horovod.toml")):
        recipe = tomllib.loads(path.read_text(encoding="utf-8"))
        try:
            version = metadata.version(recipe["package"])
        except metadata.PackageNotFoundError:
            continue
        frameworks[path.parent.name] = f"{path.parent.name}-{version}-{digest(recipe)}"
        edits += recipe["edit"]
    if not frameworks:
        raise BuildError(f"{sys.executable} has no framework to build for. Install one first.")
    device = "gpu" if gpu else "cpu"
    mpi = None if os.environ.get("HOROVOD_WITHOUT_MPI") == "1" else shutil.which("mpicxx")
    return Build(
        frameworks,
        edits=[edit for edit in edits if edit.get("only", device) == device],
        mpi=mpi and os.path.realpath(mpi),
        cuda=find_cuda() if gpu else None,
    )


def find_cuda() -> Path:
    if home := os.environ.get("CUDA_HOME"):
        return Path(home)
    nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if nvcc:
        # Ask nvcc where it lives: the one on the path may be a wrapper script.
        steps = subprocess.run([nvcc, "--dryrun", "-c", "x.cu"], capture_output=True, text=True)
        if found := re.search(r"_HERE_=(.+)", steps.stderr):
            return Path(found[1]).resolve().parent
    raise BuildError("--gpu needs the CUDA toolkit. Install it, or set CUDA_HOME to its folder.")


def check_tools() -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")[0]
    missing = [tool for tool in (compiler, "make") if not shutil.which(tool)]
    headers = Path(sysconfig.get_path("include"), "Python.h")
    if not headers.exists():
        missing.append(str(headers))
    if missing:
        raise BuildError(
            f"Building Horovod needs a C++ compiler, make and Python's headers. Not found: "
            f"{', '.join(missing)}. On Debian or Ubuntu: apt install build-essential python3-dev"
        )


def build_variables(build: Build, scratch: Path) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    variables = {
        **os.environ,
        "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ.get("PATH", ""),
        "MAKEFLAGS": f"-j{min(cores, 8)}",  # each compiler takes up to 2 GB
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
        # From GCC 13 on, other headers no longer bring these in.
        "CXXFLAGS": os.environ.get("CXXFLAGS", "") + " -include stdexcept -include cstdint",
        "HOROVOD_WITH_GLOO": "1",
        "HOROVOD_WITH_MPI" if build.mpi else "HOROVOD_WITHOUT_MPI": "1",
        "HOROVOD_WITHOUT_NVTX": "1",
    }
    for framework in ("pytorch", "tensorflow", "mxnet"):
        wanted = "WITH" if framework in build.frameworks else "WITHOUT"
        variables[f"HOROVOD_{wanted}_{framework.upper()}"] = "1"
    if build.cuda:
        variables["HOROVOD_GPU_OPERATIONS"] = "NCCL"
        variables["CUDA_HOME"] = variables["HOROVOD_CUDA_HOME"] = str(build.cuda)
        variables.update(use_frameworks_nccl(scratch))
    return variables


def use_frameworks_nccl(scratch: Path) -> dict[str, str]:
    """Link to the NCCL that pip installed with the framework: two in one process can deadlock."""
    nccl = SITE_PACKAGES / "nvidia" / "nccl"
    if "HOROVOD_NCCL_HOME" in os.environ or not nccl.is_dir():
        return {}
    (scratch / "libnccl.so").symlink_to(nccl / "lib" / "libnccl.so.2")
    # The path is relative, so that the cached wheel works in the next environment too.
    (scratch / "rpath").write_text("-rpath $ORIGIN/../../nvidia/nccl/lib")
    return {
        "HOROVOD_NCCL_LINK": "SHARED",
        "HOROVOD_NCCL_INCLUDE": str(nccl / "include"),
        "HOROVOD_NCCL_LIB": str(scratch),
        "LDFLAGS": os.environ.get("LDFLAGS", "") + f" -Wl,@{scratch / 'rpath'}",
    }


def run_logged(command: list[str], log: Path, variables: dict[str, str] | None = None) -> None:
    """Run `command` with its output in `log`, and show only how far the compiler has come."""
    shown = 0
    with (
        log.open("ab") as file,
        subprocess.Popen(
            command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as process,
    ):
        for line in process.stdout or ():
            file.write(line)
            if (percent := re.search(rb"\[ *(\d+)%\]", line)) and int(percent[1]) >= shown + 10:
                shown = int(percent[1])
                print(f"  Horovod: {shown}%", file=sys.stderr, flush=True)
    if process.returncode:
        lines = log.read_text(errors="replace").splitlines()
        errors = [line for line in lines if re.search("(?i)error:|CMake Error", line)]
        errors = errors[:3] or lines[-3:]
        raise BuildError("\n".join([f"Building Horovod failed; all of it is in {log}", *errors]))


def fetch_source(scratch: Path, log: Path) -> Path:
    download = ["download", "--no-deps", "--no-build-isolation", "--no-binary=horovod"]
    run_logged([*PIP, *download, f"--dest={scratch}", f"horovod=={VERSION}"], log)
    archive = scratch / f"horovod-{VERSION}.tar.gz"
    if hashlib.sha256(archive.read_bytes()).hexdigest() != SOURCE_SHA256:
        raise BuildError(f"{archive.name} is not the published file. Check your package index.")
    with tarfile.open(archive) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(scratch)
    return scratch / f"horovod-{VERSION}"


def compile_wheel(build: Build, cache: Path) -> Path:
    check_tools()
    engines = ["Gloo", *(["MPI"] if build.mpi else []), *(["NCCL"] if build.cuda else [])]
    print(
        f"Building Horovod {VERSION} for {' and '.join(build.frameworks)} with "
        f"{', '.join(engines)}. This takes a few minutes, once per machine.",
        file=sys.stderr,
    )
    log = cache / f"{build.name}.log"
    log.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(prefix="horovod-") as folder:
        scratch = Path(folder)
        source = fetch_source(scratch, log)
        for edit in build.edits:
            text = (source / edit["file"]).read_text(encoding="utf-8")
            if edit["old"] not in text:
                raise BuildError(f"Cannot edit Horovod's {edit['file']}: no {edit['old']!r} in it.")
            (source / edit["file"]).write_text(text.replace(edit["old"], edit["new"]), "utf-8")
        wheel = ["wheel", "-v", "--no-deps", "--no-build-isolation", "--no-cache-dir", str(source)]
        unfinished = cache / "unfinished"
        shutil.rmtree(unfinished, ignore_errors=True)
        variables = build_variables(build, scratch)
        run_logged([*PIP, *wheel, f"--wheel-dir={unfinished}"], log, variables)
    return unfinished.rename(cache / build.name)


def install(gpu: bool) -> None:
    build = describe_build(gpu)
    stamp = SITE_PACKAGES / "horovod" / "build-name.txt"
    if stamp.exists() and build.fits(stamp.read_text()) and any(stamp.parent.glob("*.py")):
        return
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ddl", "horovod")
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        cached = [path.parent for path in cache.glob("*/*.whl") if build.fits(path.parent.name)]
        folder = max(cached, key=lambda p: len(p.name)) if cached else compile_wheel(build, cache)
        wheel = next(folder.glob("*.whl"))
        run_logged([*PIP, "install", "--no-deps", "--force-reinstall", str(wheel)], cache / "log")
    stamp.write_text(folder.name)


def main() -> None:
    parser = argparse.ArgumentParser(description="Build Horovod and install it.")
    parser.add_argument("--gpu", action="store_true", help="with NCCL; needs the CUDA toolkit")
    try:
        install(parser.parse_args().gpu)
    except BuildError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("The Horovod build was interrupted.")


if __name__ == "__main__":
    main()
