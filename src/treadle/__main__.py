from treadle.frontends.cli.main import main

main()
