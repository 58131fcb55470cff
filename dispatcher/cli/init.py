"""`dispatcher init`: a role to start from."""

from __future__ import annotations

import json
import re
import shlex
from importlib.resources import files

from dispatcher.cli.frame import DEFAULT_ROLE, Options, command
from dispatcher.cli.printing import note, print_json
from dispatcher.errors import ConflictError, InvalidInputError


@command
def init(options: Options) -> None:
    """Write a starter role.yaml and handlers.py."""
    starter = files(__package__) / "starter"
    role = (starter / "role.yaml").read_text(encoding="utf-8")
    if options.model:
        if not re.fullmatch(r"[^\s/]+/\S+", options.model):
            raise InvalidInputError(f"--model must be provider/model, not {options.model!r}")
        role = re.sub(r"(?m)^model: \S+", lambda _: f"model: {json.dumps(options.model)}", role)
    texts = {
        options.role_file: role,
        options.role_file.with_name("handlers.py"): (starter / "handlers.py.txt").read_text(encoding="utf-8"),
    }
    for path in texts:
        if path.exists() or path.is_symlink():
            raise ConflictError(f"{path} exists, so nothing was written; use --role to start in another folder")
    for path, text in texts.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    if options.json:
        print_json({"files": list(texts)})
        return
    where = "" if options.role_file == DEFAULT_ROLE else f" --role {shlex.quote(str(options.role_file))}"
    note(f"Wrote {' and '.join(map(str, texts))}. Try:")
    note(f'  dispatcher run outline "Queues hold work. Workers take it."{where}')
