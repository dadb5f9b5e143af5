"""Find out what an image classifier relies on, and how far to believe each explanation."""

import lazy_loader

# The public names are listed in __init__.pyi. Each is imported when it is first used, so that the
# command's --help does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
