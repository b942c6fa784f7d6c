"""Downloading models from the Hugging Face hub."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import (
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    list_repo_files,
    snapshot_download,
    try_to_load_from_cache,
)

from abele._files import read_json
from abele.architectures.registry import architecture_of
from abele.checkpoints.checkpoint import CONFIG, GENERATION_CONFIG
from abele.checkpoints.folder import QUANTISATION_FILES, quantisation_of
from abele.checkpoints.gguf.choosing import chosen_parts
from abele.checkpoints.names import split_file
from abele.config import Config
from abele.errors import AbeleError
from abele.text.tokenizer import TOKENIZER_FILES
from abele.weights import saved

_WANTED = (
    CONFIG,
    GENERATION_CONFIG,
    *TOKENIZER_FILES,
    *QUANTISATION_FILES,
    *saved.FILES,
    "model*.safetensors*",
)


def download(name: str, revision: str | None = None, bits: int = 0) -> tuple[Path, str]:
    """The folder or the GGUF file of the model of this name, and its commit."""
    repository, wanted = split_file(name)
    with _explaining(name, revision):
        refusal = None
        if wanted is None:
            try:
                folder = _download_folder(repository, revision, bits)
                if any(folder.glob("*.safetensors")):
                    # The hub's client names a folder after its commit.
                    return folder, folder.name
            except errors.RemoteEntryNotFoundError:
                pass
            except AbeleError as error:
                # A repository of GGUF files may have a stub of a configuration.
                refusal = error
        try:
            files = list_repo_files(repository, revision=revision)
        except Exception as error:
            raise refusal or error from None
        if not any(file.lower().endswith(".gguf") for file in files):
            raise refusal or AbeleError(
                f"The hub has neither {CONFIG} with safetensors weights nor a GGUF file for {name}. Pickled "
                "weights, such as pytorch_model.bin, can run code and are never opened."
            )
        parts = chosen_parts(files, wanted, repository)
        folder = Path(snapshot_download(repository, revision=revision, allow_patterns=parts))
        return folder / parts[0], folder.name


def already_downloaded(name: str, revision: str | None) -> Path | None:
    """The folder that the hub's client has for a model, found without the network."""
    with contextlib.suppress(errors.HFValidationError):
        if isinstance(config := try_to_load_from_cache(name, CONFIG, revision=revision), str):
            return Path(config).parent
    return None


def _download_folder(name: str, revision: str | None, bits: int) -> Path:
    """A model whose configuration is refused has no weights fetched."""
    if not isinstance(try_to_load_from_cache(name, CONFIG, revision=revision), str):
        # This fails at once if the hub is out of reach, where a download would retry for half a minute.
        get_hf_file_metadata(hf_hub_url(name, CONFIG, revision=revision))
    config = Config(read_json(Path(hf_hub_download(name, CONFIG, revision=revision))), f"The model {name}")
    architecture_of(config, min(bits, 4) if quantisation_of(config) else bits)
    return Path(
        snapshot_download(name, revision=revision, allow_patterns=list(_WANTED), ignore_patterns="model*/*")
    )


@contextlib.contextmanager
def _explaining(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.RevisionNotFoundError as error:
        raise AbeleError(f"The model {name} has no revision {revision!r} on the hub.") from error
    except errors.HFValidationError as error:
        raise AbeleError(f"{name} is neither a folder nor the name of a model on the hub.") from error
    except errors.GatedRepoError as error:
        raise AbeleError(f"{name} is gated. Ask for access on the hub, and run `hf auth login`.") from error
    except errors.RepositoryNotFoundError as error:
        raise AbeleError(
            f"{name} is not a folder, and the hub has no such model that you may read."
        ) from error
    except (AbeleError, MemoryError):
        raise
    except Exception as error:
        # The hub's HTTP client, and so the types of its errors, change between its releases.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise AbeleError(f"{name} is not a folder, and could not be fetched from the hub: {cause}") from error
