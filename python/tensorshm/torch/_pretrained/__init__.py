"""transformers models over one shared copy of their weights.

transformers' own loader builds the model, and a shared tensor takes the place of one of its own
only where the two are known to be the same.
"""

import os
import warnings
from typing import Any

from ... import Store
from ..._arguments import PathLike
from ._request import Request
from ._sharing import Sharing


def from_pretrained(
    store: Store,
    path: PathLike,
    *,
    model_class: Any = None,
    name: str | None = None,
    device: Any = None,
    evictable: bool = False,
    **kwargs: Any,
) -> Any:
    """The model that transformers gives, with weights that every process on the host shares.

    It is in eval mode and has no gradients. `path` and `kwargs` are as in transformers. The first
    caller loads the weights, and so does the first after they change. If that caller passes
    `evictable`, the weights give way once no process has the model any more.
    """
    wants_info = kwargs.pop("output_loading_info", False)
    loaded = Sharing(store, Request(path, model_class, device, kwargs), name, evictable).run()
    if missing := sorted(loaded.missing_keys):
        more = f" and {len(missing) - 8} more" if len(missing) > 8 else ""
        warnings.warn(
            f"{os.fsdecode(path)!r} has no weights for {missing[:8]}{more}, so transformers has "
            "initialised them anew, and they are not shared",
            stacklevel=2,
        )
    return (loaded.model, loaded.info) if wants_info else loaded.model
