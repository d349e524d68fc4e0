from megac.cli.app import main

main()
