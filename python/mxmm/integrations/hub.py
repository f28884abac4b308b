"""`push_to_hub=True`. A library's own upload would come before the folder is complete."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub


def take_upload(options: dict[str, Any], folder: str) -> Callable[[list[str]], None] | None:
    """Removes the hub's options. If they ask for an upload, returns a function of the files."""
    wanted, name = options.pop("push_to_hub", False), options.pop("repo_id", None)
    token, private = options.pop("token", None), options.pop("private", None)
    commit = {key: options.pop(key) for key in ("commit_message", "create_pr") if key in options}

    def upload(files: list[str]) -> None:
        hub = huggingface_hub.HfApi(token=token)
        created = hub.create_repo(name or Path(folder).name, private=private, exist_ok=True)
        hub.upload_folder(
            repo_id=created.repo_id, folder_path=folder, allow_patterns=files, **commit
        )

    return upload if wanted else None
