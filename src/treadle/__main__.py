"""`python -m treadle` is the command `treadle`."""

from treadle.cli import app

if __name__ == "__main__":
    app(prog_name="treadle")
