from kernelhone.cli.main import main

main()
