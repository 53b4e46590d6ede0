import sys

from halfbyte._cli import main

sys.exit(main())
