"""Downloads one split of a data set on the Hugging Face Hub. The library datasets says which files belong to it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from handrail.core.errors import BatchError
from handrail.core.terminal import printable
from handrail.data.files.kinds import kind_by_name
from handrail.data.splits import choose_split
from handrail.repo.hub import hub_token


def download_split(
    repo: str, revision: str | None, split: str | None, default: str | None, max_files: int | None
) -> dict[str, Path]:
    """Return the names and the cached paths of a split's files. `split` may have the form CONFIG/SPLIT."""
    config, _, split = (split or "").rpartition("/")
    with _datasets(repo) as datasets:
        builder = datasets.load_dataset_builder(repo, config or None, revision=revision, token=hub_token())
        if not (splits := {str(name): urls for name, urls in (builder.config.data_files or {}).items()}):
            raise ConnectionError("the Hub cannot be reached")  # datasets has fallen back on its own cache
        urls = splits[choose_split(repo, list(splits), split or None, default, config=config)][:max_files]
        if not all(map(kind_by_name, urls)):
            raise BatchError(f"{repo} is not made of Parquet, JSON or CSV files. Load it, and give its save_to_disk.")
        manager = datasets.DownloadManager(download_config=datasets.DownloadConfig(token=hub_token()))
        names = (printable(f"{repo}/{url.partition('@')[2].partition('/')[2]}") for url in urls)
        return dict(zip(names, map(Path, manager.download(list(urls))), strict=True))


@contextmanager
def _datasets(repo: str) -> Iterator[Any]:
    """Yield the module datasets, set to contact no host but the Hub, and turn its errors into a BatchError."""
    missing = f"The input {repo} does not exist here"
    try:
        import datasets
    except ImportError:
        raise BatchError(f"{missing}. If it is on the Hub, pip install 'handrail[datasets]'.") from None
    config = datasets.config
    before = config.HF_UPDATE_DOWNLOAD_COUNTS, config.USE_PARQUET_EXPORT
    config.HF_UPDATE_DOWNLOAD_COUNTS = config.USE_PARQUET_EXPORT = False
    try:
        yield datasets
    except BatchError:
        raise
    except Exception as error:  # datasets passes on whatever its HTTP client and its parser of cards raise
        if isinstance(error, datasets.exceptions.DatasetNotFoundError):
            fix = "Check the spelling. If it is private or gated, set HF_TOKEN to a token that may read it."
            raise BatchError(f"{missing}, and the Hub shows no such data set or revision. {fix}") from error
        why = printable(" ".join(str(error).partition("Example of usage")[0].split())[:400].rstrip("."))
        fix = "Check the network, or give a file."
        if isinstance(error, ValueError):
            fix = f"To choose a configuration, give {repo}:CONFIG/SPLIT."
        raise BatchError(f"{missing}, and cannot be loaded from the Hub ({why}). {fix}") from error
    finally:
        config.HF_UPDATE_DOWNLOAD_COUNTS, config.USE_PARQUET_EXPORT = before
