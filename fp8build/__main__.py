from fp8build.cli.main import main

main()
