from boxwright.cli.main import main

main()
