"""`os.register_at_fork`, which a system with no `fork` lacks."""

import os
from collections.abc import Callable

at_fork: Callable[..., None] = getattr(os, "register_at_fork", lambda **_: None)
