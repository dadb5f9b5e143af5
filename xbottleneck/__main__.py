"""``python -m xbottleneck``."""

from xbottleneck.cli import main

if __name__ == "__main__":
    main()
