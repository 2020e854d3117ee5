import sys

from renderkit.cli import main

sys.exit(main())
