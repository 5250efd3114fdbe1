import sys

from gym3lite._cli import main

if __name__ == "__main__":
    sys.exit(main())
