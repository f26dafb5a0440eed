"""The newer libraries that a bundle installs for its worker, in a folder that nothing else imports from."""

import hashlib
import logging
import subprocess
import sys
import sysconfig
import tempfile
import zipimport
from importlib.metadata import version
from pathlib import Path

from huggingface_hub.constants import HF_ASSETS_CACHE
from packaging.version import Version

from handrail.core.errors import LoadError

# The last release that runs on the default container's torch 2.5.1. The next two claim to, but fail to import on it.
TRANSFORMERS = "5.17.0"
# These are installed without their dependencies, so that pip brings no second torch. Every host has the other ones.
PINS = (
    f"transformers=={TRANSFORMERS}",
    "accelerate==1.15.0",
    "anyio==4.16.0",
    "click==8.5.1",
    "h11==0.16.0",
    "hf-xet==1.8.2",
    "httpcore==1.0.9",
    "httpx==0.29.0",
    "huggingface-hub==1.33.0",
    "peft==0.22.0",
    "regex==2026.12.23",
    "safetensors==0.8.0",
    "tokenizers==0.23.3",
    "typing-extensions==4.16.0",
)

logger = logging.getLogger(__name__)


def can_upgrade() -> bool:
    """Return whether Handrail runs from a bundle and the host's transformers is older than `TRANSFORMERS`.

    A bundle installs packages at each start anyway. A Handrail that was installed with pip never installs anything.
    """
    bundled = isinstance(__spec__.loader, zipimport.zipimporter)
    return bundled and Version(version("transformers")) < Version(TRANSFORMERS)


def install() -> Path:
    """Install `PINS` in a cache folder unless they are there already, and return the folder.

    The folder appears complete or not at all, so a later start can trust it.
    """
    key = hashlib.sha256(repr((PINS, sys.implementation.cache_tag, sysconfig.get_platform())).encode()).hexdigest()
    site = Path(HF_ASSETS_CACHE, "handrail", f"site-{key[:16]}")
    if site.is_dir():
        return site
    logger.info("Installing transformers %s and what it needs in %s, for Handrail alone.", TRANSFORMERS, site)
    try:
        site.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=site.parent) as scratch:
            _run_pip(staged := Path(scratch, "site"))
            staged.rename(site)
    except OSError as error:
        if not site.is_dir():  # if it exists, another replica on this disk installed it first
            raise LoadError(
                f"The model needs transformers {TRANSFORMERS}, which cannot be installed in {site.parent}: "
                f"{error.strerror}. Set HF_ASSETS_CACHE to a writable folder with room."
            ) from None
    return site


def _run_pip(target: Path) -> None:
    options = ("--no-deps", "--only-binary=:all:", "--no-compile", "--no-cache-dir", "--no-user", "--no-input")
    command = (sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *options)
    pip = subprocess.run([*command, "--target", target, *PINS], capture_output=True, text=True, errors="replace")
    if pip.returncode:
        said = "".join(f"\n  {line[:300]}" for line in pip.stderr.strip().splitlines()[-4:])
        raise LoadError(
            f"The model needs transformers {TRANSFORMERS}, and pip failed to install it:{said}\nLet the endpoint reach "
            "a package index, or use a custom container."
        )
