from lmstream.cli.app import main

main()
