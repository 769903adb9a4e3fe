"""The `cellq` command, which is also `python -m cellq_ops`."""

import atexit
import gc


def main() -> None:
    # Looking for garbage among the modules, as they load and again at exit, takes a third of a short run.
    atexit.register(gc.freeze)
    gc.disable()
    from cellq_ops import cli

    gc.freeze()
    gc.enable()
    cli.main()


if __name__ == "__main__":
    main()
