"""Downloading models from the Hugging Face hub."""

from pathlib import Path

from huggingface_hub import (
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
    try_to_load_from_cache,
)

from abele._files import read_json
from abele.checkpoints.checkpoint import CONFIG, GENERATION_CONFIG
from abele.checkpoints.folder import checked_architecture
from abele.config import Config
from abele.errors import AbeleError
from abele.text.tokenizer import TOKENIZER_FILES
from abele.weights import saved


def download(name: str, revision: str | None = None, bits: int = 0) -> Path:
    """A folder with the model of this name. One whose configuration is refused has no weights fetched."""
    try:
        if not isinstance(try_to_load_from_cache(name, CONFIG, revision=revision), str):
            # This fails at once if the hub is out of reach, where a download would retry for half a minute.
            get_hf_file_metadata(hf_hub_url(name, CONFIG, revision=revision))
        settings = read_json(Path(hf_hub_download(name, CONFIG, revision=revision)))
        checked_architecture(Config(settings, f"The model {name}"), bits)
        wanted = [CONFIG, GENERATION_CONFIG, *TOKENIZER_FILES, "model*.safetensors*", *saved.FILES]
        return Path(
            snapshot_download(name, revision=revision, allow_patterns=wanted, ignore_patterns="model*/*")
        )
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
    except errors.RemoteEntryNotFoundError as error:
        raise AbeleError(
            f"The hub has no config.json for {name}, so it is not a model that can run."
        ) from error
    except (AbeleError, MemoryError):
        raise
    except Exception as error:
        # The hub's HTTP client, and so the types of its errors, change between its releases.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise AbeleError(f"{name} is not a folder, and could not be fetched from the hub: {cause}") from error
