import sys

from renderkit.cli import program

sys.exit(program())
