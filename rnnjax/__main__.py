import sys

from rnnjax._src.cli.main import main

sys.exit(main())
