from fp8build.cli import main

main()
