"""Put libjpeg-turbo's library into this interpreter's environment, to load JPEGs faster.

    python environments/install_turbojpeg.py

Its makers publish no wheel, and most systems have a version that cannot crop, so this takes one
file from conda-forge's package. Training works without it, and sees the same pixels.
"""

import hashlib
import io
import os
import platform
import sys
import tarfile
import zipfile
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from backports import zstd

# By system and processor: the package, and its SHA-256. On x86, 3.2 asks the processor for its
# features with every image, which is slow in a virtual machine.
PACKAGES = {
    "Linux x86_64": (
        "linux-64/libjpeg-turbo-3.1.4.1-hb03c661_0",
        "10056646c28115b174de81a44e23e3a0a3b95b5347d2e6c45cc6d49d35294256",
    ),
    "Linux aarch64": (
        "linux-aarch64/libjpeg-turbo-3.2.0-he30d5cf_1",
        "c5626ea672be2e59784f9be20dc8ceb7961b8ab0053651ded2dffec64e4b8245",
    ),
}
LIBRARY = "lib/libturbojpeg.so.0"  # in the package, and in the environment


def download(package: str, sha256: str) -> bytes:
    server = os.environ.get("CONDA_CHANNEL_ALIAS") or "https://conda.anaconda.org"
    with urlopen(f"{server.rstrip('/')}/conda-forge/{package}.conda", timeout=15) as response:
        content = response.read()
    if hashlib.sha256(content).hexdigest() != sha256:
        raise ValueError("the download is not the published file")
    return content


def library_in(package: str, content: bytes) -> bytes:
    packed = zipfile.ZipFile(io.BytesIO(content)).read(f"pkg-{Path(package).name}.tar.zst")
    with tarfile.open(fileobj=io.BytesIO(zstd.decompress(packed))) as tar:
        file = tar.extractfile(LIBRARY)
        assert file is not None
        return file.read()


def install() -> None:
    machine = f"{platform.system()} {platform.machine()}"
    if machine not in PACKAGES:
        raise ValueError(f"no package is listed for {machine}")
    package, sha256 = PACKAGES[machine]
    # Renamed into place, since a running job may have the old one open.
    unfinished = Path(sys.prefix, f"{LIBRARY}.unfinished")
    unfinished.write_bytes(library_in(package, download(package, sha256)))
    unfinished.replace(Path(sys.prefix, LIBRARY))


def main() -> None:
    if os.environ.get("DDL_TURBOJPEG") == "0":
        return
    if sys.prefix == sys.base_prefix:
        sys.exit("This is for a virtual environment. With conda: conda install libjpeg-turbo")
    try:
        install()
    except (OSError, HTTPException, ValueError) as error:
        sys.exit(
            f"libjpeg-turbo was not installed ({error}). Training works without it, and loads "
            f"JPEGs about a tenth slower. To try again: {sys.executable} {__file__}"
        )


if __name__ == "__main__":
    main()
