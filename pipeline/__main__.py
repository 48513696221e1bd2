import sys

from trainprep._cli import main

if __name__ == "__main__":
    sys.exit(main())
