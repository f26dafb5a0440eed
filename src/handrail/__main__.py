from handrail.cli.app import main

main()
