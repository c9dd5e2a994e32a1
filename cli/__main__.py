from jalon.cli.main import main

main()
