import sys

from lmstream.cli.app import main
from lmstream.engine.distributed.rank_info import rank_info_from_env


def run() -> None:
    """The command line as a whole process, which may be one of a distributed job."""
    try:
        main()
    except SystemExit as leaving:
        if rank_info_from_env() and "torch" in sys.modules:
            from lmstream.engine.distributed.launcher import exit_before_finalization

            exit_before_finalization(int(leaving.code or 0))
        raise


if __name__ == "__main__":
    run()
