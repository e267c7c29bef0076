from pycnn.cli import main

main()
