import sys

from torch_modcache.cli import main

if __name__ == "__main__":
    sys.exit(main())
